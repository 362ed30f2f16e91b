// Makes a CPU build of ONNX Runtime pass for a CUDA build whose device memory is the
// host's. All else, the binding of inputs and outputs too, is the real runtime's.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *real;
static OrtApi api;
static OrtApiBase base;
static int memory_device = -1;

static OrtStatus *providers(char ***list, int *n) {
  static char *names[] = {"TensorrtExecutionProvider", "CUDAExecutionProvider", "XnnpackExecutionProvider",
                          "CPUExecutionProvider"};
  *list = names;
  *n = 4;
  return NULL;
}

static OrtStatus *release_providers(char **list, int n) { return NULL; }

static OrtStatus *memory_info(const char *name, OrtAllocatorType type, int id, OrtMemType mem, OrtMemoryInfo **out) {
  if (!strcmp(name, "Cuda")) memory_device = id;
  return real->CreateMemoryInfo("Cpu", type, 0, mem, out);
}

// The device's allocator comes second, and takes the place of the host's.
static OrtStatus *register_allocator(OrtEnv *env, OrtAllocator *a) {
  real->ReleaseStatus(real->UnregisterAllocator(env, a->Info(a)));
  return real->RegisterAllocator(env, a);
}

static OrtStatus *create_options(OrtCUDAProviderOptionsV2 **out) {
  *out = calloc(1, sizeof(int));
  return NULL;
}

static OrtStatus *update_options(OrtCUDAProviderOptionsV2 *o, const char *const *keys, const char *const *values, size_t n) {
  if (n != 1 || strcmp(keys[0], "device_id")) return real->CreateStatus(ORT_FAIL, "unknown option");
  *(int *)o = atoi(values[0]);
  return NULL;
}

static OrtStatus *append(OrtSessionOptions *s, const OrtCUDAProviderOptionsV2 *o) {
  if (*(const int *)o == 0) // device 0 is the broken one
    return real->CreateStatus(ORT_FAIL, "/src/bridge.cc:19 Get() [ONNXRuntimeError] : 1 : FAIL : no libcudnn.so.9");
  return *(const int *)o == memory_device ? NULL : real->CreateStatus(ORT_FAIL, "the allocator is for another device");
}

static void release_options(OrtCUDAProviderOptionsV2 *o) { free(o); }

// The other providers fail, and say what they were given.
static OrtStatus *append_other(OrtSessionOptions *s, const char *name, const char *const *keys, const char *const *values, size_t n) {
  char message[1000];
  int end = sprintf(message, "%s", name);
  for (size_t i = 0; i < n; i++) end += sprintf(message + end, " %s=%s", keys[i], values[i]);
  return real->CreateStatus(ORT_FAIL, message);
}

static OrtStatus *create_tensorrt(OrtTensorRTProviderOptionsV2 **out) { return NULL; }

static OrtStatus *update_tensorrt(OrtTensorRTProviderOptionsV2 *o, const char *const *keys, const char *const *values, size_t n) {
  return append_other(NULL, "TensorRT", keys, values, n);
}

static const OrtApi *get_api(uint32_t version) { return &api; }

const OrtApiBase *OrtGetApiBase(void) {
  const OrtApiBase *(*get_base)(void) = dlsym(dlopen(REAL_RUNTIME, RTLD_NOW), "OrtGetApiBase");
  base = *get_base();
  real = base.GetApi(ORT_API_VERSION);
  base.GetApi = get_api;
  api = *real;
  api.GetAvailableProviders = providers;
  api.ReleaseAvailableProviders = release_providers;
  api.CreateMemoryInfo = memory_info;
  api.RegisterAllocator = register_allocator;
  api.CreateCUDAProviderOptions = create_options;
  api.UpdateCUDAProviderOptions = update_options;
  api.SessionOptionsAppendExecutionProvider_CUDA_V2 = append;
  api.ReleaseCUDAProviderOptions = release_options;
  api.SessionOptionsAppendExecutionProvider = append_other;
  api.CreateTensorRTProviderOptions = create_tensorrt;
  api.UpdateTensorRTProviderOptions = update_tensorrt;
  api.Run = NULL; // it would bring outputs to the host
  return &base;
}
