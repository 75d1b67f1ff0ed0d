// Runs a signature through TensorFlow's C API, which has the session loader of TF Serving. It links
// only libtensorflow, without Python or tf_nlm.
//
//   run_signature OP_LIBRARY EXPORT INPUT_TENSOR,... OUTPUT_TENSOR,... THREADS TEXT...
//
// A TEXT of the form "file:PATH" is replaced by the file's bytes. Every input gets the same texts.
// OP_LIBRARY is empty, or the path of tensorflow-text ops that TF Serving links.
// The batch runs once. Then THREADS concurrent clients each run the batch and each single text.
// Outputs are printed flattened: UNIT_SEPARATOR ends a value and RECORD_SEPARATOR ends a tensor.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

enum { MAX_COUNT = 16, RECORD_SEPARATOR = 0x1e, UNIT_SEPARATOR = 0x1f };

static TF_Session* session;
static TF_Output inputs[MAX_COUNT], outputs[MAX_COUNT];
static int input_count, output_count, text_count;
static char** texts;

static void check_status(TF_Status* status) {
  if (TF_GetCode(status) == TF_OK) return;
  fprintf(stderr, "%s\n", TF_Message(status));
  exit(1);
}

static int find_tensors(TF_Graph* graph, char* names, TF_Output* tensors) {
  int count = 0;
  for (char* name = strtok(names, ","); name; name = strtok(NULL, ",")) {
    char* colon = strrchr(name, ':');
    *colon = 0;
    tensors[count++] = (TF_Output){TF_GraphOperationByName(graph, name), atoi(colon + 1)};
  }
  return count;
}

static void initialize_string(TF_TString* string, const char* text) {
  TF_StringInit(string);
  if (strncmp(text, "file:", 5)) return TF_StringCopy(string, text, strlen(text));
  FILE* file = fopen(text + 5, "rb");
  char* bytes = malloc(1 << 26);
  TF_StringCopy(string, bytes, fread(bytes, 1, 1 << 26, file));
  free(bytes);
  fclose(file);
}

static void print_tensor(const TF_Tensor* tensor, FILE* out) {
  void* data = TF_TensorData(tensor);
  for (int64_t i = 0; i < TF_TensorElementCount(tensor); ++i) {
    if (TF_TensorType(tensor) == TF_FLOAT) fprintf(out, "%.9g", ((float*)data)[i]);
    if (TF_TensorType(tensor) == TF_INT32) fprintf(out, "%d", ((int32_t*)data)[i]);
    if (TF_TensorType(tensor) == TF_STRING) {
      const TF_TString* string = (TF_TString*)data + i;
      const char* bytes = TF_StringGetDataPointer(string);
      for (size_t offset = 0; offset < TF_StringGetSize(string); ++offset) {
        fputc(bytes[offset] == RECORD_SEPARATOR || bytes[offset] == UNIT_SEPARATOR ? '?'
                                                                                   : bytes[offset],
              out);
      }
    }
    fputc(UNIT_SEPARATOR, out);
  }
  fputc(RECORD_SEPARATOR, out);
}

static void run_batch(char** batch_texts, int64_t batch_size, FILE* out) {
  TF_Tensor* batch = TF_AllocateTensor(TF_STRING, &batch_size, 1, batch_size * sizeof(TF_TString));
  for (int64_t row = 0; row < batch_size; ++row) {
    initialize_string((TF_TString*)TF_TensorData(batch) + row, batch_texts[row]);
  }
  TF_Tensor *input_tensors[] = {batch, batch}, *output_tensors[MAX_COUNT];
  TF_Status* status = TF_NewStatus();
  TF_SessionRun(session, NULL, inputs, input_tensors, input_count, outputs, output_tensors,
                output_count, NULL, 0, NULL, status);
  check_status(status);
  for (int i = 0; i < output_count; ++i) print_tensor(output_tensors[i], out);
}

static void* run_client(void* out) {
  run_batch(texts, text_count, out);
  for (int row = 0; row < text_count; ++row) run_batch(texts + row, 1, out);
  return NULL;
}

int main(int argc, char** argv) {
  TF_Status* status = TF_NewStatus();
  if (*argv[1]) TF_LoadLibrary(argv[1], status);
  check_status(status);
  TF_Graph* graph = TF_NewGraph();
  const char* tag = "serve";
  session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, argv[2], &tag, 1, graph,
                                         NULL, status);
  check_status(status);
  input_count = find_tensors(graph, argv[3], inputs);
  output_count = find_tensors(graph, argv[4], outputs);
  texts = argv + 6;
  text_count = argc - 6;
  run_batch(texts, text_count, stdout);

  const int client_count = atoi(argv[5]);
  pthread_t threads[MAX_COUNT];
  FILE* files[MAX_COUNT];
  for (int i = 0; i < client_count; ++i) {
    files[i] = tmpfile();
    pthread_create(threads + i, NULL, run_client, files[i]);
  }
  for (int i = 0; i < client_count; ++i) {
    pthread_join(threads[i], NULL);
    rewind(files[i]);
    for (int byte; (byte = fgetc(files[i])) != EOF;) putchar(byte);
  }
  return 0;
}
