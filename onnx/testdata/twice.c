// A library with one custom operator, berth.test.Twice.
#include <onnxruntime_c_api.h>

static const OrtApi *api;

#define TRY(call)                  \
  do {                             \
    OrtStatus *status = (call);    \
    if (status) return status;     \
  } while (0)

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
  const OrtValue *input;
  OrtValue *output;
  OrtTensorTypeAndShapeInfo *info;
  int64_t n;
  float *x, *y;
  TRY(api->KernelContext_GetInput(context, 0, &input));
  TRY(api->GetTensorTypeAndShape(input, &info));
  TRY(api->GetDimensions(info, &n, 1));
  api->ReleaseTensorTypeAndShapeInfo(info);
  TRY(api->KernelContext_GetOutput(context, 0, &n, 1, &output));
  TRY(api->GetTensorMutableData((OrtValue *)input, (void **)&x));
  TRY(api->GetTensorMutableData(output, (void **)&y));
  for (int64_t i = 0; i < n; i++) y[i] = 2 * x[i];
  return NULL;
}

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *a, const OrtKernelInfo *info, void **kernel) { return NULL; }
static void destroy(void *kernel) {}
static const char *name(const OrtCustomOp *op) { return "Twice"; }
static const char *provider(const OrtCustomOp *op) { return NULL; }
static size_t one(const OrtCustomOp *op) { return 1; }
static ONNXTensorElementDataType floats(const OrtCustomOp *op, size_t i) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t i) { return INPUT_OUTPUT_REQUIRED; }
static OrtMemType memory(const OrtCustomOp *op, size_t i) { return OrtMemTypeDefault; }

static const OrtCustomOp twice = {
    .version = 16,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = floats,
    .GetInputTypeCount = one,
    .GetOutputType = floats,
    .GetOutputTypeCount = one,
    .GetInputCharacteristic = required,
    .GetOutputCharacteristic = required,
    .GetInputMemoryType = memory,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = destroy,
};

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  OrtCustomOpDomain *domain;
  api = base->GetApi(16);
  TRY(api->CreateCustomOpDomain("berth.test", &domain));
  TRY(api->CustomOpDomain_Add(domain, &twice));
  return api->AddCustomOpDomain(options, domain);
}
