/* The C interface, from C99. */
#include <samebits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODEL SAMEBITS_TEST_DATA "/encoder-int8-v1.onnx"
#define DECODER SAMEBITS_TEST_DATA "/decoder-int8-cache-v1.onnx"
#define CHECK(condition) check(condition, #condition, __LINE__)

enum { kInputs = 3, kTokens = 5 };
static const int64_t kShape[] = {1, kTokens};
static const int64_t kIds[kTokens] = {3, 1, 4, 1, 5};
static const int64_t kOnes[kTokens] = {1, 1, 1, 1, 1};
static const samebits_tensor kGood[kInputs] = {{"token_type_ids", SAMEBITS_INT64, 2, kShape, kOnes},
                                               {"attention_mask", SAMEBITS_INT64, 2, kShape, kOnes},
                                               {"input_ids", SAMEBITS_INT64, 2, kShape, kIds}};

static void check(int holds, const char* condition, int line) {
  if (!holds) {
    fprintf(stderr, "line %d: %s; the last error was: %s\n", line, condition,
            samebits_last_error());
    exit(1);
  }
}

static int says(const char* words) { return strstr(samebits_last_error(), words) != NULL; }

static samebits_status run_with_ids(samebits_session* session, samebits_tensor ids,
                                    samebits_result** result) {
  const samebits_tensor inputs[kInputs] = {kGood[0], kGood[1], ids};
  return samebits_session_run(session, inputs, kInputs, result);
}

static void a_model_that_cannot_open_is_explained(void) {
  samebits_session* session = (samebits_session*)&session;
  CHECK(samebits_session_open("absent.onnx", 1, &session) == SAMEBITS_MODEL_ERROR);
  CHECK(session == NULL && says("absent.onnx"));
  CHECK(samebits_session_open(MODEL, -2, &session) == SAMEBITS_VALUE_ERROR &&
        says("threads is -2"));
  CHECK(samebits_session_open(NULL, 1, &session) == SAMEBITS_VALUE_ERROR && says("path is NULL"));
  CHECK(samebits_session_open(MODEL, 1, NULL) == SAMEBITS_VALUE_ERROR);
  samebits_session_close(NULL);
  samebits_result_free(NULL);
}

static void a_session_describes_its_ports(const samebits_session* session) {
  size_t count = 0;
  const samebits_tensor* ports = samebits_session_inputs(session, &count);
  CHECK(count == kInputs && strcmp(ports[0].name, "input_ids") == 0);
  CHECK(ports[0].dtype == SAMEBITS_INT64 && ports[0].rank == 2 && ports[0].shape[1] == -1);
  ports = samebits_session_outputs(session, &count);
  CHECK(count > 0 && strcmp(ports[0].name, "hidden") == 0 && ports[0].dtype == SAMEBITS_FLOAT32);
  CHECK(samebits_session_outputs(NULL, &count) == NULL && count == 0);
}

static void bad_inputs_are_explained(samebits_session* session) {
  static const int64_t negative[] = {1, -5};
  static const int64_t too_high[kTokens] = {3, 1, 4, 1, 500};
  static const struct {
    samebits_tensor ids;
    samebits_status status;
    const char* words;
  } cases[] = {
      {{"ids", SAMEBITS_INT64, 2, kShape, kIds}, SAMEBITS_VALUE_ERROR, "no input 'ids'"},
      {{"attention_mask", SAMEBITS_INT64, 2, kShape, kIds}, SAMEBITS_VALUE_ERROR, "twice"},
      {{NULL, SAMEBITS_INT64, 2, kShape, kIds}, SAMEBITS_VALUE_ERROR, "name is NULL"},
      {{"input_ids", SAMEBITS_FLOAT32, 2, kShape, kIds}, SAMEBITS_TYPE_ERROR, "needs int64"},
      {{"input_ids", 99, 2, kShape, kIds}, SAMEBITS_TYPE_ERROR, "99"},
      {{"input_ids", SAMEBITS_INT64, -1, kShape, kIds}, SAMEBITS_VALUE_ERROR, "rank -1"},
      {{"input_ids", SAMEBITS_INT64, 2, NULL, kIds}, SAMEBITS_VALUE_ERROR, "shape is NULL"},
      {{"input_ids", SAMEBITS_INT64, 2, negative, kIds}, SAMEBITS_VALUE_ERROR, "negative"},
      {{"input_ids", SAMEBITS_INT64, 2, kShape, NULL}, SAMEBITS_VALUE_ERROR, "data is NULL"},
      {{"input_ids", SAMEBITS_INT64, 2, kShape, too_high}, SAMEBITS_VALUE_ERROR, "index 500"}};
  for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); ++i) {
    samebits_result* result = (samebits_result*)&result;
    CHECK(run_with_ids(session, cases[i].ids, &result) == cases[i].status);
    CHECK(result == NULL && says(cases[i].words));
  }
}

static void unaligned_inputs_work_and_results_outlive_the_session(samebits_session* session) {
  int64_t storage[kTokens + 1];
  samebits_tensor unaligned = kGood[2];
  unaligned.data = memcpy((char*)storage + 1, kIds, sizeof(kIds));
  samebits_result* first = NULL;
  samebits_result* second = NULL;
  CHECK(run_with_ids(session, kGood[2], &first) == SAMEBITS_OK);
  CHECK(run_with_ids(session, unaligned, &second) == SAMEBITS_OK);
  samebits_session_close(session);

  const samebits_tensor* a = samebits_result_outputs(first, NULL);
  const samebits_tensor* b = samebits_result_outputs(second, NULL);
  CHECK(strcmp(a->name, "hidden") == 0 && a->rank == 3 && a->shape[1] == kTokens);
  CHECK(a->data != b->data && memcmp(a->data, b->data, sizeof(float) * kTokens * a->shape[2]) == 0);
  samebits_result_free(first);
  samebits_result_free(second);
}

enum { kMostWritten = 20 };

/* Reads one token at a time, and returns how many there were. */
static size_t finish_reply(samebits_engine* engine, int64_t id, int64_t* tokens,
                           samebits_finish wanted) {
  samebits_finish finish = SAMEBITS_NOT_FINISHED;
  size_t total = 0;
  while (finish == SAMEBITS_NOT_FINISHED) {
    size_t count = 0;
    double logprob = -1;
    CHECK(samebits_engine_step(engine) == SAMEBITS_OK);
    CHECK(samebits_engine_read(engine, id, tokens + total, &logprob, 1, &count, &finish) ==
          SAMEBITS_OK);
    CHECK(count <= 1 && logprob < 0);
    total += count;
  }
  CHECK(finish == wanted);
  return total;
}

static void an_engine_gives_a_request_the_same_tokens_in_any_company(void) {
  samebits_engine_options options = {.size = sizeof(options), .context = 100};
  samebits_request request = {.size = sizeof(request),
                              .prompt = kIds,
                              .prompt_count = kTokens,
                              .max_tokens = kMostWritten,
                              .temperature = 1};
  samebits_engine* engine = NULL;
  int64_t ids[3];
  int64_t alone[kMostWritten + 1];
  int64_t beside[kMostWritten + 1];
  CHECK(samebits_engine_open(DECODER, &options, &engine) == SAMEBITS_OK);
  CHECK(samebits_engine_add(engine, &request, ids) == SAMEBITS_OK);
  CHECK(finish_reply(engine, ids[0], alone, SAMEBITS_FINISHED_AT_LENGTH) == kMostWritten);
  samebits_engine_close(engine);

  options.draft = DECODER;
  CHECK(samebits_engine_open(DECODER, &options, &engine) == SAMEBITS_OK);
  CHECK(samebits_engine_add(engine, &request, &ids[0]) == SAMEBITS_OK);
  CHECK(samebits_engine_add(engine, &request, &ids[1]) == SAMEBITS_OK);
  request.ends = alone;
  request.end_count = 1;
  CHECK(samebits_engine_add(engine, &request, &ids[2]) == SAMEBITS_OK);
  CHECK(finish_reply(engine, ids[2], beside, SAMEBITS_FINISHED_AT_END) == 0);
  samebits_engine_cancel(engine, ids[0]);
  CHECK(finish_reply(engine, ids[1], beside, SAMEBITS_FINISHED_AT_LENGTH) == kMostWritten);
  CHECK(memcmp(alone, beside, kMostWritten * sizeof(int64_t)) == 0);

  size_t count = 0;
  samebits_finish finish = 0;
  CHECK(samebits_engine_read(engine, ids[0], beside, NULL, 1, &count, &finish) != SAMEBITS_OK);
  CHECK(says("was cancelled"));
  request.top_p = 2;
  CHECK(samebits_engine_add(engine, &request, ids) == SAMEBITS_VALUE_ERROR && says("top_p is 2"));
  request.size = 0;
  CHECK(samebits_engine_add(engine, &request, ids) == SAMEBITS_VALUE_ERROR && says("its sizeof"));
  samebits_engine_close(engine);
  CHECK(samebits_engine_open(MODEL, &options, &engine) == SAMEBITS_MODEL_ERROR && engine == NULL);
  options.context = 0;
  CHECK(samebits_engine_open(DECODER, &options, &engine) != SAMEBITS_OK && says("context is 0"));
}

int main(void) {
  CHECK(samebits_api_version() == 1000 * SAMEBITS_API_MAJOR + SAMEBITS_API_MINOR);
  CHECK(samebits_arithmetic_version() >= 1);
  a_model_that_cannot_open_is_explained();

  samebits_session* session = NULL;
  CHECK(samebits_session_open(MODEL, 0, &session) == SAMEBITS_OK);
  a_session_describes_its_ports(session);
  bad_inputs_are_explained(session);
  unaligned_inputs_work_and_results_outlive_the_session(session);
  an_engine_gives_a_request_the_same_tokens_in_any_company();
  puts("The C interface passed.");
  return 0;
}
