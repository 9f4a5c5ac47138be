// The little that samebits uses of XLA's foreign function interface, version 0.3.
//
// It is a C ABI, in which every struct begins with its size and grows only at its end. Declaring
// these beginnings here spares every build a copy of jaxlib, and the tests run them against one.
#pragma once
#include <cstddef>
#include <cstdint>

namespace samebits::xla {

inline constexpr int32_t kMajorVersion = 0;
inline constexpr int32_t kMinorVersion = 3;
inline constexpr int32_t kMetadataExtension = 1;
inline constexpr int32_t kInvalidArgument = 3;
inline constexpr int32_t kArrayAttribute = 1;
inline constexpr int32_t kStringAttribute = 4;

struct Extension {
  size_t size;
  int32_t type;
  Extension* next;
};

struct Head {
  size_t size;
  Extension* extension;
};

struct Version {
  Head head;
  int32_t major;
  int32_t minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// With this extension, XLA asks which version the handler speaks instead of running it.
struct MetadataRequest {
  Extension extension;
  Metadata* metadata;
};

struct ErrorRequest {
  Head head;
  const char* message;
  int32_t code;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  void* (*create_error)(ErrorRequest* request);
};

struct Buffer {
  Head head;
  int32_t dtype;
  void* data;
  int64_t rank;
  const int64_t* sizes;
};

struct Buffers {
  Head head;
  int64_t count;
  const int32_t* kinds;
  const Buffer* const* each;
};

struct Text {
  const char* data;
  size_t length;
};

struct List {
  int32_t dtype;
  size_t count;
  const void* data;
};

struct Attributes {
  Head head;
  int64_t count;
  const int32_t* kinds;
  const Text* const* names;
  const void* const* values;
};

struct CallFrame {
  Head head;
  const Api* api;
  void* context;
  int32_t stage;
  Buffers inputs;
  Buffers outputs;
  Attributes attributes;
};

}  // namespace samebits::xla
