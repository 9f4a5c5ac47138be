// Lets the program that embeds samebits stop a long call, as Python does on Ctrl-C.
#pragma once
#include <map>

namespace samebits {

// The handler stops the call by throwing. Every thread that computes calls it, at most five times
// a second, between two pieces of work and with no lock held.
void set_interrupt_handler(void (*handler)());

// Takes a few nanoseconds unless the handler is due.
void poll_interrupt();

// How many calls of the handler are under way on this thread.
int interrupt_depth();

// For a thread_local buffer that is in use across a poll, as across any job of a ThreadPool. The
// handler may call samebits itself, and that call gets a buffer of its own.
template <typename T>
class Reentrant {
 public:
  T& get() { return levels_[interrupt_depth()]; }

 private:
  std::map<int, T> levels_;
};

}  // namespace samebits
