// What every function of the C interface does with bad arguments and with exceptions.
#pragma once
#include "samebits.h"
#include "samebits/base/error.h"

namespace samebits {

inline thread_local std::string last_error;

// No exception may reach C.
template <typename Body>
samebits_status guarded(Body body) noexcept {
  const auto failure = [](samebits_status status, const std::exception& error) {
    last_error = error.what();
    return status;
  };
  try {
    body();
    return SAMEBITS_OK;
  } catch (const ValueError& error) {
    return failure(SAMEBITS_VALUE_ERROR, error);
  } catch (const TypeError& error) {
    return failure(SAMEBITS_TYPE_ERROR, error);
  } catch (const ModelError& error) {
    return failure(SAMEBITS_MODEL_ERROR, error);
  } catch (const std::exception& error) {
    return failure(SAMEBITS_SYSTEM_ERROR, error);
  }
}

template <typename T>
T* required(T* pointer, const char* what) {
  if (pointer == nullptr) {
    throw ValueError(what, " is NULL");
  }
  return pointer;
}

}  // namespace samebits
