/* Runs a text encoder on four token ids, and prints the first token's vector. */
#include <samebits.h>
#include <stdio.h>

int main(int count, char** arguments) {
  if (count != 2) {
    fputs("usage: run_encoder MODEL.onnx\n", stderr);
    return 2;
  }
  const int64_t shape[] = {1, 4};
  const int64_t ids[] = {101, 7592, 2088, 102};
  const int64_t mask[] = {1, 1, 1, 1};
  const int64_t types[] = {0, 0, 0, 0};
  const samebits_tensor inputs[] = {{"input_ids", SAMEBITS_INT64, 2, shape, ids},
                                    {"attention_mask", SAMEBITS_INT64, 2, shape, mask},
                                    {"token_type_ids", SAMEBITS_INT64, 2, shape, types}};

  samebits_session* session = NULL;
  samebits_result* result = NULL;
  if (samebits_session_open(arguments[1], 0, &session) != SAMEBITS_OK ||
      samebits_session_run(session, inputs, 3, &result) != SAMEBITS_OK) {
    fprintf(stderr, "%s\n", samebits_last_error());
    samebits_session_close(session);
    return 1;
  }
  const samebits_tensor* hidden = samebits_result_outputs(result, NULL);
  for (int64_t i = 0; i < hidden->shape[hidden->rank - 1]; ++i) {
    printf("%.9g\n", ((const float*)hidden->data)[i]);
  }
  samebits_result_free(result);
  samebits_session_close(session);
  return 0;
}
