#include "samebits/engine/scheduler.h"

#include <algorithm>
#include <thread>

#include "samebits/base/checked.h"
#include "samebits/base/limits.h"

namespace samebits {

namespace {

constexpr int64_t kMostRunning = 64;
// The rows of a step. There are fewer while someone waits for each step's token.
constexpr int64_t kStepTokens = 256;
constexpr int64_t kStepTokensBesideDecoding = 128;
// Up to this many rows, a run's time goes mostly to reading the weights.
constexpr int64_t kSpareRows = DraftLength::kLongest + 1;

// How many pages the cache may have, and how many it fills before it reuses idle ones.
std::pair<int64_t, int64_t> page_budget(const Decoder& decoder, const EngineOptions& options) {
  constexpr int64_t kUsualBytes = int64_t{1} << 30;
  // Finding a prefix scans the first pages of all that are kept.
  constexpr int64_t kMostKeptPages = 1 << 14;
  const int64_t page_bytes = std::max<int64_t>(
      decoder.page_bytes() + (options.draft != nullptr ? options.draft->page_bytes() : 0), 1);
  const int64_t pages =
      options.cache_memory.value_or(std::min(kUsualBytes, memory_limit() / 8)) / page_bytes;
  if (options.cache_memory && pages < 1) {
    throw ValueError("cache_memory is ", *options.cache_memory, " bytes; it must be at least ",
                     page_bytes, ", which ", kPageTokens, " tokens take");
  }
  const int64_t whole = options.cache_memory ? 0 : decoder.context_length() / kPageTokens + 1;
  return {std::max(pages, whole), std::min(pages, kMostKeptPages)};
}

// Where the system refuses a page, the sequence that wanted it fails, and the others go on.
template <typename Take>
bool takes_pages(Sequence& sequence, Take take) {
  try {
    return take();
  } catch (const Error& error) {
    sequence.finish(Finish::kError, error.what());
    return false;
  }
}

bool has_room_to_guess(PagePool& pool, Sequence& sequence, int64_t tokens) {
  try {
    return pool.reserve(sequence.cache, tokens);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Scheduler::Scheduler(Decoder& decoder, const EngineOptions& options)
    : Scheduler(decoder, options, page_budget(decoder, options)) {}

Scheduler::Scheduler(Decoder& decoder, const EngineOptions& options,
                     std::pair<int64_t, int64_t> pages)
    : decoder_(decoder), pool_(decoder, pages.first, pages.second) {
  if (options.draft == nullptr && !options.looks_up) {
    return;
  }
  if (!decoder.takes_batches() || (options.draft != nullptr && !options.draft->takes_batches())) {
    throw ValueError("speculation needs models that take batches, and the ",
                     decoder.takes_batches() ? "draft" : "model", " does not");
  }
  drafter_ = options.draft != nullptr
                 ? make_model_drafter(*options.draft, pages.first, pages.second)
                 : make_lookup_drafter();
}

int64_t Scheduler::longest_sequence() const {
  const int64_t context = decoder_.context_length();
  return pool_.capacity() > context / kPageTokens ? context : pool_.capacity() * kPageTokens;
}

void Scheduler::release(Sequence& sequence) {
  pool_.release(sequence.cache);
  if (drafter_) {
    drafter_->forget(sequence.id);
  }
}

void Scheduler::remove_if(FunctionRef<bool(const Sequence&)> is_gone) {
  for (Sequence& sequence : sequences_) {
    if (is_gone(sequence)) {
      release(sequence);
    }
  }
  sequences_.remove_if(is_gone);
}

// Evicts younger sequences, which later compute again what has left the cache by then.
bool Scheduler::make_room(Sequence& sequence) {
  auto youngest = sequences_.rbegin();
  while (!pool_.reserve(sequence.cache, std::ssize(sequence.needed()))) {
    youngest = std::find_if(youngest, sequences_.rend(),
                            [](const Sequence& other) { return other.cache.is_held(); });
    if (&*youngest == &sequence) {
      return false;
    }
    release(*youngest);
    ++counts_.evictions;
  }
  return true;
}

// Whether a running sequence is about to compute much of this one's start.
bool Scheduler::will_be_cached(const Sequence& sequence) {
  constexpr int64_t kWorthWaiting = 16;
  const std::span<const int64_t> tokens = sequence.reusable();
  const int64_t known = pool_.known_length(tokens, sequence.is_long());
  return decoder_.takes_batches() && std::ranges::any_of(sequences_, [&](const Sequence& other) {
           return other.cache.is_held() && !other.awaits_mask() &&
                  other.is_long() == sequence.is_long() &&
                  std::ranges::mismatch(tokens, other.needed()).in1 - tokens.begin() >=
                      known + kWorthWaiting;
         });
}

bool Scheduler::admit(Sequence& sequence) {
  if (counts().running >= kMostRunning || will_be_cached(sequence) ||
      !pool_.acquire(sequence.cache, sequence.reusable(), std::ssize(sequence.needed()),
                     sequence.is_long())) {
    return false;
  }
  sequence.cached_tokens = sequence.cached_tokens.value_or(sequence.cache.length());
  return true;
}

void Scheduler::add_guesses(std::vector<Slot>& slots) {
  int64_t spare = kSpareRows - std::ssize(slots);
  std::vector<Draft> drafts;
  for (Slot& slot : slots) {
    Sequence& sequence = *slot.sequence;
    const int64_t length = std::ssize(slot.tokens);
    const int64_t most =
        std::min({sequence.draft_length.next(), spare, sequence.longest_for_now() - length});
    if (most > 0 && !sequence.request().is_constrained &&
        has_room_to_guess(pool_, sequence, length + most)) {
      drafts.push_back(
          {sequence.id, &sequence.request(), sequence.reply_start(), most, &slot.tokens});
      spare -= most;
    }
  }
  drafter_->guess(drafts);
  for (Slot& slot : slots) {
    const int64_t length = std::ssize(slot.sequence->needed());
    slot.tokens.erase(std::find_if(slot.tokens.begin() + length, slot.tokens.end(),
                                   [&](int64_t token) { return token >= decoder_.vocabulary(); }),
                      slot.tokens.end());
    slot.guesses = std::ssize(slot.tokens) - length;
  }
}

void Scheduler::add_prompts(std::vector<Slot>& slots) {
  int64_t rows = slots.empty() ? kStepTokens : kStepTokensBesideDecoding;
  for (const Slot& slot : slots) {
    rows -= 1 + slot.guesses;
  }
  bool admits = true;
  for (Sequence& sequence : sequences_) {
    if (rows <= 0 || sequence.is_finished() || sequence.is_decoding() || sequence.awaits_mask()) {
      continue;
    }
    if (!sequence.cache.is_held()) {
      admits = admits && takes_pages(sequence, [&] { return admit(sequence); });
      if (!admits) {
        continue;
      }
    }
    // A model that takes no batches may scale a whole piece together, so its pieces never vary.
    const int64_t past = sequence.cache.length();
    const int64_t most = decoder_.takes_batches()
                             ? rows
                             : std::clamp<int64_t>(sequence.reply_start() - past, 1, kStepTokens);
    const auto tokens =
        sequence.needed().first(std::min(past + most, std::ssize(sequence.needed())));
    slots.push_back({&sequence, {tokens.begin(), tokens.end()}});
    rows -= std::ssize(tokens) - past;
  }
}

std::vector<Scheduler::Slot> Scheduler::schedule() {
  std::vector<Slot> slots;
  for (Sequence& sequence : sequences_) {
    if (sequence.cache.is_held() && sequence.cache.is_long() != sequence.is_long()) {
      release(sequence);
    }
    if (!sequence.is_finished() && sequence.is_decoding() && !sequence.awaits_mask() &&
        takes_pages(sequence, [&] { return make_room(sequence); })) {
      slots.push_back({&sequence, {sequence.needed().begin(), sequence.needed().end()}});
    }
  }
  if (drafter_) {
    add_guesses(slots);
  }
  add_prompts(slots);
  return slots;
}

void Scheduler::accept(Slot& slot, std::span<Event> events) {
  Sequence& sequence = *slot.sequence;
  const int64_t known = std::ssize(slot.tokens) - slot.guesses;
  int64_t accepted = 0;
  for (Event& event : events) {
    if (sequence.is_finished()) {
      break;
    }
    const bool is_guessed = accepted < slot.guesses && event.token == slot.tokens[known + accepted];
    sequence.advance(std::move(event));
    if (slot.guesses > 0 && !is_guessed) {
      break;
    }
    accepted += is_guessed ? 1 : 0;
  }
  pool_.commit(sequence.cache, std::span(slot.tokens).first(known + accepted));
  if (slot.guesses > 0) {
    sequence.draft_length.record(slot.guesses, accepted);
    counts_.guessed += slot.guesses;
    counts_.accepted += accepted;
  }
}

void Scheduler::run(std::span<Slot> slots) {
  std::vector<Decoder::Segment> segments;
  // For each row of logits, its sequence and the tokens that it follows.
  std::vector<std::pair<const Sequence*, std::span<const int64_t>>> rows;
  // An unpaged model's new cache counts only once its logits have been judged.
  std::vector<Tensor> unpaged;
  for (Slot& slot : slots) {
    PagePool::Lease& cache = slot.sequence->cache;
    const int64_t length = std::ssize(slot.tokens);
    const int64_t wanted = slot.sequence->wanted(length);
    segments.push_back({slot.tokens, cache.length(), wanted,
                        decoder_.grows_in_place() ? cache.caches() : &(unpaged = *cache.caches()),
                        cache.is_long()});
    for (int64_t end = length - wanted + 1; end <= length; ++end) {
      rows.emplace_back(slot.sequence, std::span(slot.tokens).first(end));
    }
  }
  const Tensor logits = decoder_.run(segments);
  const Context& context = decoder_.session().context();
  const int64_t size = logits.shape().back();
  std::vector<Event> events(rows.size());
  context.pool.run(std::ssize(rows), [&](int64_t row) {
    events[row] = rows[row].first->judge(context.kernels, rows[row].second,
                                         std::span(logits.data<float>() + row * size, size));
  });
  std::span<Event> rest = events;
  for (size_t index = 0; index < slots.size(); ++index) {
    *slots[index].sequence->cache.caches() = *segments[index].caches;
    accept(slots[index], rest.first(segments[index].wanted));
    rest = rest.subspan(segments[index].wanted);
  }
}

// Sequences whose masks may never come must not keep the others from their memory. But most masks
// are only being computed on another thread, so they get some time.
bool Scheduler::unblock() {
  constexpr int64_t kPatientMilliseconds = 200;
  if (std::ranges::all_of(sequences_, [](const Sequence& sequence) {
        return sequence.awaits_mask() || sequence.is_finished();
      })) {
    return false;
  }
  if (++blocked_steps_ < kPatientMilliseconds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return true;
  }
  for (Sequence& sequence : sequences_) {
    if (sequence.awaits_mask() && sequence.cache.is_held()) {
      release(sequence);
      ++counts_.evictions;
    }
  }
  return true;
}

bool Scheduler::step() {
  std::vector<Slot> slots = schedule();
  if (slots.empty()) {
    return unblock();
  }
  blocked_steps_ = 0;
  ++counts_.steps;
  if (decoder_.takes_batches() && slots.size() > 1) {
    try {
      run(slots);
      return true;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): alone, only the guilty one fails
    }
  }
  for (Slot& slot : slots) {
    try {
      run({&slot, 1});
    } catch (const Error& error) {
      // A guess may be what the model refuses, and must not end the request.
      slot.guesses > 0 ? slot.sequence->draft_length.record(slot.guesses, 0)
                       : slot.sequence->finish(Finish::kError, error.what());
    }
  }
  return true;
}

EngineCounts Scheduler::counts() const {
  EngineCounts counts = counts_;
  counts.running = std::ranges::count_if(
      sequences_, [](const Sequence& sequence) { return sequence.cache.is_held(); });
  counts.waiting = std::ssize(sequences_) - counts.running;
  counts.pages_in_use = pool_.in_use();
  counts.pages_allocated = pool_.allocated();
  return counts;
}

}  // namespace samebits
