// Guesses at the tokens that sequences will draw. The engine checks several guesses in one run and
// keeps those that it would have drawn anyway, so a drafter changes the speed and nothing else.
#pragma once
#include <memory>
#include <span>

#include "samebits/engine/request.h"
#include "samebits/runtime/decoder.h"

namespace samebits {

struct Draft {
  int64_t id;
  const Request* request;
  int64_t reply_start;
  int64_t most;
  // The sequence so far, to which the drafter appends at most `most` guesses.
  std::vector<int64_t>* tokens;
};

class Drafter {
 public:
  virtual ~Drafter() = default;
  virtual void guess(std::span<const Draft> drafts) = 0;
  // The sequence has ended, or waits for memory.
  virtual void forget(int64_t /*id*/) {}
};

// Guesses that a sequence goes on as it did where its last tokens stood before.
std::unique_ptr<Drafter> make_lookup_drafter();

// Lets a smaller model write ahead, with the sequence's own seed and penalties. The numbers are
// PagePool's.
std::unique_ptr<Drafter> make_model_drafter(Decoder& decoder, int64_t capacity, int64_t kept);

// How many guesses are worth checking, by how a sequence's last ones fared.
class DraftLength {
 public:
  static constexpr int64_t kLongest = 15;

  // Call it once for each step. 0 while it pauses.
  int64_t next();
  void record(int64_t guessed, int64_t accepted);

 private:
  int64_t length_ = 3;
  int64_t misses_ = 0;
  int64_t pause_ = 0;
};

}  // namespace samebits
