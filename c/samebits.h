/* samebits for C, and for any language that can call it: load an ONNX model, and run it or
 * generate with it.
 *
 * A program built against one version of this interface runs with every later library of the same
 * major version. A minor version only adds functions and constants.
 *
 * A function that can fail returns a status, and on failure sets its result to NULL. No function
 * keeps a pointer that it was given. */
#ifndef SAMEBITS_H
#define SAMEBITS_H

#include <stddef.h>
#include <stdint.h>

#define SAMEBITS_API_MAJOR 1
#define SAMEBITS_API_MINOR 1

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef int32_t samebits_status;
enum {
  SAMEBITS_OK = 0,
  SAMEBITS_VALUE_ERROR = 1, /* a wrong argument or input, or a limit was exceeded */
  SAMEBITS_TYPE_ERROR = 2,  /* an input has the wrong dtype */
  SAMEBITS_MODEL_ERROR = 3, /* the model is missing, malformed or unsupported */
  SAMEBITS_SYSTEM_ERROR = 4 /* anything else */
};

/* The numbers are ONNX's. A bool is a byte that holds 0 or 1. */
typedef int32_t samebits_dtype;
enum {
  SAMEBITS_FLOAT32 = 1,
  SAMEBITS_UINT8 = 2,
  SAMEBITS_INT8 = 3,
  SAMEBITS_UINT16 = 4,
  SAMEBITS_INT16 = 5,
  SAMEBITS_INT32 = 6,
  SAMEBITS_INT64 = 7,
  SAMEBITS_BOOL = 9,
  SAMEBITS_FLOAT16 = 10,
  SAMEBITS_FLOAT64 = 11,
  SAMEBITS_UINT32 = 12,
  SAMEBITS_UINT64 = 13,
  SAMEBITS_BFLOAT16 = 16
};

/* A contiguous, row-major array. Where it describes a model's input or output, `data` is NULL, a
 * size that is not fixed is -1, and so is `rank` if the model declares no shape. */
typedef struct samebits_tensor {
  const char* name;
  samebits_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const void* data;
} samebits_tensor;

typedef struct samebits_session samebits_session;
typedef struct samebits_result samebits_result;

/* 1000 * SAMEBITS_API_MAJOR + SAMEBITS_API_MINOR, as they were when the library was built. */
int32_t samebits_api_version(void);

/* Libraries with the same arithmetic version compute the same bits. */
int32_t samebits_arithmetic_version(void);

/* The message of this thread's last failed call. Valid until another call fails on this thread. */
const char* samebits_last_error(void);

/* Loads an ONNX file. 0 threads means SAMEBITS_THREADS, or else one for each usable CPU. */
samebits_status samebits_session_open(const char* path, int32_t threads,
                                      samebits_session** session);

/* Frees a session, which no thread may be running. Its results stay valid. NULL is ignored. */
void samebits_session_close(samebits_session* session);

/* Each returns an array of *count descriptions, which the session owns. */
const samebits_tensor* samebits_session_inputs(const samebits_session* session, size_t* count);
const samebits_tensor* samebits_session_outputs(const samebits_session* session, size_t* count);

/* Inputs are matched by name. Any number of threads may run one session at once. */
samebits_status samebits_session_run(samebits_session* session, const samebits_tensor* inputs,
                                     size_t input_count, samebits_result** result);

/* An array of *count outputs in the model's order, which the result owns. */
const samebits_tensor* samebits_result_outputs(const samebits_result* result, size_t* count);

/* NULL is ignored. */
void samebits_result_free(samebits_result* result);

/* Generating, since version 1.1. An engine serves many requests at once, on token ids. A request's
 * tokens and log-probabilities do not depend on the others. Any thread may call any function but
 * samebits_engine_close at any time. */
typedef struct samebits_engine samebits_engine;

/* In these two structs, set `size` to the struct's sizeof. A field that is 0 has its default. */
typedef struct samebits_engine_options {
  size_t size;
  int64_t context;      /* needed: the most tokens of a sequence, as in the model's config.json */
  int64_t cache_memory; /* in bytes; by default a whole context, or 1 GiB if that is more */
  const char* draft;    /* to speculate: "lookup", or the path of a smaller model */
  int64_t threads;      /* as for a session */
} samebits_engine_options;

typedef struct samebits_request {
  size_t size;
  const int64_t* prompt;
  size_t prompt_count;
  int64_t max_tokens;  /* needed */
  const int64_t* ends; /* tokens that end the reply, and are no part of it */
  size_t end_count;
  uint64_t seed;
  int64_t top_k;
  float temperature; /* 0 takes the likeliest token */
  float top_p;
  float min_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
} samebits_request;

typedef int32_t samebits_finish;
enum {
  SAMEBITS_NOT_FINISHED = 0,
  SAMEBITS_FINISHED_AT_END = 1,   /* it drew one of `ends` */
  SAMEBITS_FINISHED_AT_LENGTH = 2 /* it reached max_tokens, or filled the context */
};

samebits_status samebits_engine_open(const char* path, const samebits_engine_options* options,
                                     samebits_engine** engine);

/* Frees an engine, which no thread may be using, with its requests. NULL is ignored. */
void samebits_engine_close(samebits_engine* engine);

samebits_status samebits_engine_add(samebits_engine* engine, const samebits_request* request,
                                    int64_t* id);

/* Runs the model once for the requests that can go on, or waits for another thread's step. */
samebits_status samebits_engine_step(samebits_engine* engine);

/* Reads up to `capacity` of a request's new tokens, and their log-probabilities unless that array
 * is NULL. Once *finish is set, all have been read and the id has ended. It also ends with an
 * error, which is the request's alone. */
samebits_status samebits_engine_read(samebits_engine* engine, int64_t id, int64_t* tokens,
                                     double* logprobs, size_t capacity, size_t* count,
                                     samebits_finish* finish);

/* Ends a request, and frees its memory by the end of the running step. An ended id is ignored. */
void samebits_engine_cancel(samebits_engine* engine, int64_t id);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
