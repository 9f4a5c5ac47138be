#include "samebits/engine/drafter.h"

#include <algorithm>

#include "samebits/engine/page_pool.h"

namespace samebits {

namespace {

class LookupDrafter : public Drafter {
 public:
  void guess(std::span<const Draft> drafts) override {
    for (const Draft& draft : drafts) {
      std::vector<int64_t>& tokens = *draft.tokens;
      const int64_t next = after_longest_match(tokens);
      // It may run on into its own guesses, as a text that repeats itself does.
      for (int64_t index = 0; next > 0 && index < draft.most; ++index) {
        tokens.push_back(tokens[next + index]);
      }
    }
  }

 private:
  // Of equally long matches, the latest. 0 if there is none.
  static int64_t after_longest_match(std::span<const int64_t> tokens) {
    constexpr int64_t kShortest = 3;
    constexpr int64_t kLongEnough = 16;
    int64_t best = 0;
    int64_t longest = kShortest - 1;
    for (int64_t end = std::ssize(tokens) - 1; end > longest && longest < kLongEnough; --end) {
      const auto before = tokens.first(end).last(std::min(end, kLongEnough));
      const int64_t equal =
          std::mismatch(before.rbegin(), before.rend(), tokens.rbegin()).first - before.rbegin();
      if (equal > longest) {
        best = end;
        longest = equal;
      }
    }
    return best;
  }
};

class ModelDrafter : public Drafter {
 public:
  ModelDrafter(Decoder& decoder, int64_t capacity, int64_t kept)
      : decoder_(decoder), pool_(decoder, capacity, kept) {}

  void guess(std::span<const Draft> drafts) override {
    try {
      std::vector<Draft> ready = catch_up(drafts);
      while (!ready.empty()) {
        guess_once(ready);
        std::erase_if(ready, [](const Draft& draft) { return draft.most == 0; });
      }
    } catch (const Error&) {  // such as a token that only the larger model has
      return;
    }
  }

  void forget(int64_t id) override {
    if (auto found = followers_.extract(id)) {
      pool_.release(found.mapped().cache);
    }
  }

 private:
  struct Follower {
    PagePool::Lease cache;
    // The tokens that its pages were written with, guesses too.
    std::vector<int64_t> written;
  };

  // Returns the drafts that one run brings up to date. Of a long prompt, it reads a piece a step.
  std::vector<Draft> catch_up(std::span<const Draft> drafts) {
    std::vector<Draft> ready;
    int64_t budget = 256;
    for (const Draft& draft : drafts) {
      const std::span<const int64_t> tokens = *draft.tokens;
      const auto before_last = tokens.first(tokens.size() - 1);
      const int64_t room = std::ssize(tokens) + draft.most - 1;
      auto& [cache, written] = followers_[draft.id];
      const bool is_long = std::ssize(tokens) > decoder_.short_context();
      if (cache.is_held() && cache.is_long() != is_long) {
        pool_.release(cache);
        written.clear();
      }
      if (room > decoder_.context_length() ||
          !(cache.is_held() ? pool_.reserve(cache, room)
                            : pool_.acquire(cache, before_last, room, is_long))) {
        continue;
      }
      const int64_t right = std::ranges::mismatch(written, before_last).in1 - written.begin();
      pool_.commit(cache, tokens.first(std::max(right, cache.length())));
      const int64_t missing = std::ssize(tokens) - cache.length();
      if (missing <= budget) {
        ready.push_back(draft);
      } else if (budget > 0) {
        const auto piece = tokens.first(cache.length() + budget);
        decoder_.run(
            std::array{Decoder::Segment{piece, cache.length(), 0, cache.caches(), is_long}});
        pool_.commit(cache, piece);
      }
      budget -= std::min(missing, budget);
      written.assign(tokens.begin(), tokens.begin() + cache.length());
    }
    return ready;
  }

  void guess_once(std::vector<Draft>& drafts) {
    std::vector<Decoder::Segment> segments;
    for (const Draft& draft : drafts) {
      auto& [cache, written] = followers_.at(draft.id);
      segments.push_back({*draft.tokens, std::ssize(written), 1, cache.caches(), cache.is_long()});
    }
    Tensor logits = decoder_.run(segments);
    const int64_t size = logits.shape().back();
    auto* row = logits.data<float>();
    for (Draft& draft : drafts) {
      followers_.at(draft.id).written = *draft.tokens;
      penalize(std::span(row, size), draft.request->penalties, *draft.tokens, draft.reply_start);
      draft.tokens->push_back(sample_token(decoder_.session().context().kernels,
                                           std::span(row, size), draft.request->sampling,
                                           std::ssize(*draft.tokens)));
      --draft.most;
      row += size;
    }
  }

  Decoder& decoder_;
  PagePool pool_;
  std::map<int64_t, Follower> followers_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter() { return std::make_unique<LookupDrafter>(); }

std::unique_ptr<Drafter> make_model_drafter(Decoder& decoder, int64_t capacity, int64_t kept) {
  return std::make_unique<ModelDrafter>(decoder, capacity, kept);
}

int64_t DraftLength::next() {
  pause_ = std::max<int64_t>(pause_ - 1, 0);
  return pause_ > 0 ? 0 : length_;
}

// Each miss in a row doubles the pause, so a drafter that never hits is soon hardly asked.
void DraftLength::record(int64_t guessed, int64_t accepted) {
  constexpr int64_t kMostDoublings = 6;
  misses_ = accepted > 0 ? 0 : std::min(misses_ + 1, kMostDoublings);
  pause_ = int64_t{1} << misses_;
  length_ = accepted == guessed ? std::min(2 * length_ + 1, kLongest)
                                : std::max(accepted + 1, misses_ > 1 ? 1 : length_ / 2);
}

}  // namespace samebits
