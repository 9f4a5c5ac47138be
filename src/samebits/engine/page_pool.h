// The cache's memory: pages of kPageTokens tokens, under a budget.
//
// Pages form a tree, in which a path spells the tokens that its pages hold. A new sequence takes
// the longest path that it starts with, so that only its other tokens are computed. Pages that no
// sequence uses stay in the tree until their memory is needed, the least recently used first.
#pragma once
#include <deque>
#include <list>

#include "samebits/runtime/decoder.h"

namespace samebits {

class PagePool {
  struct Page;

 public:
  // One sequence's cache. Give it back with release().
  class Lease {
   public:
    // How many tokens it holds.
    int64_t length() const { return length_; }
    bool is_held() const { return !pages_.empty(); }
    // For Decoder::Segment.
    bool is_long() const { return is_long_; }
    std::vector<Tensor>* caches() { return &caches_; }

   private:
    friend class PagePool;
    std::vector<Page*> pages_;
    std::vector<Tensor> caches_;
    int64_t length_ = 0;
    bool is_long_ = false;
  };

  // It has at most `capacity` pages. Beyond `kept`, it reuses an idle page before it makes one. If
  // the decoder's cache is not in pages, they only count its memory. Unless it takes batches,
  // nothing is shared.
  PagePool(const Decoder& decoder, int64_t capacity, int64_t kept);

  // How many of the first tokens the pool holds.
  int64_t known_length(std::span<const int64_t> tokens, bool is_long = false) {
    return find(tokens, is_long).length;
  }

  // These two return false, and change nothing, if too many pages are in use.
  // Starts a lease with as much of `reusable` as the pool holds, and room for `tokens` in all.
  bool acquire(Lease& lease, std::span<const int64_t> reusable, int64_t tokens,
               bool is_long = false);
  bool reserve(Lease& lease, int64_t tokens);

  // Says that the lease's pages now hold all these tokens. What was written past them, such as a
  // guess that proved wrong, is never read.
  void commit(Lease& lease, std::span<const int64_t> tokens) const;
  void release(Lease& lease);

  int64_t capacity() const { return capacity_; }
  int64_t allocated() const { return std::ssize(pages_); }
  int64_t in_use() const { return allocated() - std::ssize(idle_); }

 private:
  struct Page {
    Tensor memory;
    std::vector<int64_t> tokens;
    Page* parent = nullptr;
    std::vector<Page*> children;
    int64_t users = 0;
    std::list<Page*>::iterator place;  // in idle_, if it has no users
  };

  // The tokens that match end in this page.
  struct Match {
    Page* page;
    int64_t length;
  };

  Page* root(bool is_long) { return is_long ? &long_root_ : &root_; }
  Match find(std::span<const int64_t> tokens, bool is_long);
  void add_page();
  Page* take_page();
  void append(Lease& lease, Page* page);
  static void unlink(Page* page);

  const Decoder& decoder_;
  int64_t capacity_;
  int64_t kept_;
  Page root_;
  // Sequences that pass the decoder's short_context() have other keys for the same tokens.
  Page long_root_;
  std::deque<Page> pages_;
  // A page always comes before its parent, so the first has no children.
  std::list<Page*> idle_;
};

}  // namespace samebits
