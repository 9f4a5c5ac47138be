#include "samebits/engine/page_pool.h"

#include <algorithm>

#include "samebits/base/checked.h"

namespace samebits {

PagePool::PagePool(const Decoder& decoder, int64_t capacity, int64_t kept)
    : decoder_(decoder), capacity_(capacity), kept_(std::min(kept, capacity)) {}

// Sequences that ran side by side may have equal pages, so several branches can match.
PagePool::Match PagePool::find(std::span<const int64_t> tokens, bool is_long) {
  Match best{root(is_long), 0};
  std::vector<Match> open{best};
  while (!open.empty()) {
    const Match parent = open.back();
    open.pop_back();
    for (Page* page : parent.page->children) {
      const int64_t equal = std::ranges::mismatch(page->tokens, tokens.subspan(parent.length)).in1 -
                            page->tokens.begin();
      const Match match{page, parent.length + equal};
      best = match.length > best.length ? match : best;
      if (equal == kPageTokens) {
        open.push_back(match);
      }
    }
  }
  return best;
}

void PagePool::unlink(Page* page) {
  if (page->parent != nullptr) {
    std::erase(page->parent->children, page);
  }
  page->parent = nullptr;
  page->tokens.clear();
}

void PagePool::add_page() {
  Tensor memory = decoder_.grows_in_place() ? decoder_.new_page() : Tensor();
  Page& page = pages_.emplace_back();
  page.memory = std::move(memory);
  page.place = idle_.insert(idle_.begin(), &page);
}

// The page is idle, and in no path.
PagePool::Page* PagePool::take_page() {
  if (idle_.empty()) {
    add_page();
  } else if (!idle_.front()->tokens.empty() && allocated() < kept_) {
    try {
      add_page();
    } catch (const Error&) {  // there is less memory than the budget, and an idle page will do
      kept_ = allocated();
    }
  }
  unlink(idle_.front());
  return idle_.front();
}

void PagePool::append(Lease& lease, Page* page) {
  if (page->parent == nullptr) {
    page->parent = lease.is_held() ? lease.pages_.back() : root(lease.is_long_);
    page->parent->children.push_back(page);
  }
  if (page->users++ == 0) {
    idle_.erase(page->place);
  }
  lease.pages_.push_back(page);
  if (page->memory) {
    lease.caches_.push_back(page->memory);
  }
}

bool PagePool::acquire(Lease& lease, std::span<const int64_t> reusable, int64_t tokens,
                       bool is_long) {
  const auto [last, length] = find(reusable, is_long);
  const bool ends_inside = length % kPageTokens != 0;
  std::vector<Page*> shared;
  for (Page* page = ends_inside ? last->parent : last; page != root(is_long); page = page->parent) {
    shared.push_back(page);
  }
  const int64_t used = std::ranges::count_if(shared, [](Page* page) { return page->users > 0; });
  if (ceil_div(tokens, kPageTokens) - used > capacity_ - in_use()) {
    return false;
  }
  lease.is_long_ = is_long;
  std::for_each(shared.rbegin(), shared.rend(), [&](Page* page) { append(lease, page); });
  reserve(lease, tokens);
  // A page that matches in part is copied, since the sequence will write to it. If it has just been
  // taken from the tree, it still has its bytes.
  if (Page* own = ends_inside ? lease.pages_[shared.size()] : last; own != last) {
    std::copy_n(last->memory.data(), last->memory.bytes(), own->memory.data());
  }
  lease.length_ = std::ssize(shared) * kPageTokens;
  commit(lease, reusable.first(length));
  return true;
}

bool PagePool::reserve(Lease& lease, int64_t tokens) {
  const int64_t missing = ceil_div(tokens, kPageTokens) - std::ssize(lease.pages_);
  if (missing > capacity_ - in_use()) {
    return false;
  }
  for (int64_t page = 0; page < missing; ++page) {
    append(lease, take_page());
  }
  return true;
}

void PagePool::commit(Lease& lease, std::span<const int64_t> tokens) const {
  for (int64_t at = lease.length_; decoder_.takes_batches() && at < std::ssize(tokens); ++at) {
    lease.pages_[at / kPageTokens]->tokens.push_back(tokens[at]);
  }
  lease.length_ = std::ssize(tokens);
}

void PagePool::release(Lease& lease) {
  std::for_each(lease.pages_.rbegin(), lease.pages_.rend(), [&](Page* page) {
    if (--page->users > 0) {
      return;
    }
    if (page->tokens.empty()) {
      unlink(page);
    }
    page->place = idle_.insert(page->tokens.empty() ? idle_.begin() : idle_.end(), page);
  });
  lease = {};
}

}  // namespace samebits
