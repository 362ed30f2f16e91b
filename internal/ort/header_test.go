package ort

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/berth/berth/internal/testenv"
)

// signatures gives each function's parameters as the binding passes them.
var signatures = map[string]string{
	"GetErrorMessage":                "const char *(*)(const OrtStatus *)",
	"DisableTelemetryEvents":         "const OrtEnv *",
	"CreateSession":                  "const OrtEnv *, const char *, const OrtSessionOptions *, OrtSession **",
	"Run":                            "OrtSession *, const OrtRunOptions *, const char *const *, const OrtValue *const *, size_t, const char *const *, size_t, OrtValue **",
	"CreateSessionOptions":           "OrtSessionOptions **",
	"DisableMemPattern":              "OrtSessionOptions *",
	"DisableCpuMemArena":             "OrtSessionOptions *",
	"SetSessionLogSeverityLevel":     "OrtSessionOptions *, int",
	"SetIntraOpNumThreads":           "OrtSessionOptions *, int",
	"SessionGetInputCount":           "const OrtSession *, size_t *",
	"SessionGetOutputCount":          "const OrtSession *, size_t *",
	"SessionGetInputTypeInfo":        "const OrtSession *, size_t, OrtTypeInfo **",
	"SessionGetOutputTypeInfo":       "const OrtSession *, size_t, OrtTypeInfo **",
	"SessionGetInputName":            "const OrtSession *, size_t, OrtAllocator *, char **",
	"SessionGetOutputName":           "const OrtSession *, size_t, OrtAllocator *, char **",
	"CreateRunOptions":               "OrtRunOptions **",
	"RunOptionsSetTerminate":         "OrtRunOptions *",
	"RunOptionsUnsetTerminate":       "OrtRunOptions *",
	"CreateTensorWithDataAsOrtValue": "const OrtMemoryInfo *, void *, size_t, const int64_t *, size_t, ONNXTensorElementDataType, OrtValue **",
	"GetTensorMutableData":           "OrtValue *, void **",
	"CastTypeInfoToTensorInfo":       "const OrtTypeInfo *, const OrtTensorTypeAndShapeInfo **",
	"GetOnnxTypeFromTypeInfo":        "const OrtTypeInfo *, enum ONNXType *",
	"GetTensorElementType":           "const OrtTensorTypeAndShapeInfo *, enum ONNXTensorElementDataType *",
	"GetDimensionsCount":             "const OrtTensorTypeAndShapeInfo *, size_t *",
	"GetDimensions":                  "const OrtTensorTypeAndShapeInfo *, int64_t *, size_t",
	"GetSymbolicDimensions":          "const OrtTensorTypeAndShapeInfo *, const char **, size_t",
	"GetTensorTypeAndShape":          "const OrtValue *, OrtTensorTypeAndShapeInfo **",
	"CreateMemoryInfo":               "const char *, enum OrtAllocatorType, int, enum OrtMemType, OrtMemoryInfo **",
	"AllocatorFree":                  "OrtAllocator *, void *",
	"GetAllocatorWithDefaultOptions": "OrtAllocator **",
	"GetAvailableProviders":          "char ***, int *",
	"ReleaseAvailableProviders":      "char **, int",
	"AddSessionConfigEntry":          "OrtSessionOptions *, const char *, const char *",
	"RunWithBinding":                 "OrtSession *, const OrtRunOptions *, const OrtIoBinding *",
	"CreateIoBinding":                "OrtSession *, OrtIoBinding **",
	"BindInput":                      "OrtIoBinding *, const char *, const OrtValue *",
	"BindOutput":                     "OrtIoBinding *, const char *, const OrtValue *",
	"BindOutputToDevice":             "OrtIoBinding *, const char *, const OrtMemoryInfo *",
	"GetBoundOutputValues":           "const OrtIoBinding *, OrtAllocator *, OrtValue ***, size_t *",
	"AddInitializer":                 "OrtSessionOptions *, const char *, const OrtValue *",
	"RegisterAllocator":              "OrtEnv *, OrtAllocator *",
	"UnregisterAllocator":            "OrtEnv *, const OrtMemoryInfo *",
	"CreateCUDAProviderOptions":      "OrtCUDAProviderOptionsV2 **",
	"UpdateCUDAProviderOptions":      "OrtCUDAProviderOptionsV2 *, const char *const *, const char *const *, size_t",
	"ReleaseCUDAProviderOptions":     "void (*)(OrtCUDAProviderOptionsV2 *)",

	"CreateSessionFromArray":                   "const OrtEnv *, const void *, size_t, const OrtSessionOptions *, OrtSession **",
	"SetSessionGraphOptimizationLevel":         "OrtSessionOptions *, GraphOptimizationLevel",
	"SessionGetOverridableInitializerCount":    "const OrtSession *, size_t *",
	"SessionGetOverridableInitializerTypeInfo": "const OrtSession *, size_t, OrtTypeInfo **",
	"SessionGetOverridableInitializerName":     "const OrtSession *, size_t, OrtAllocator *, char **",
	"GetStringTensorDataLength":                "const OrtValue *, size_t *",
	"GetStringTensorContent":                   "const OrtValue *, void *, size_t, size_t *, size_t",
	"SessionGetModelMetadata":                  "const OrtSession *, OrtModelMetadata **",
	"ModelMetadataGetProducerName":             "const OrtModelMetadata *, OrtAllocator *, char **",
	"ModelMetadataGetGraphName":                "const OrtModelMetadata *, OrtAllocator *, char **",
	"ModelMetadataGetDomain":                   "const OrtModelMetadata *, OrtAllocator *, char **",
	"ModelMetadataGetDescription":              "const OrtModelMetadata *, OrtAllocator *, char **",
	"ModelMetadataLookupCustomMetadataMap":     "const OrtModelMetadata *, OrtAllocator *, const char *, char **",
	"ModelMetadataGetVersion":                  "const OrtModelMetadata *, int64_t *",
	"ModelMetadataGetCustomMetadataMapKeys":    "const OrtModelMetadata *, OrtAllocator *, char ***, int64_t *",
	"CreateEnvWithGlobalThreadPools":           "OrtLoggingLevel, const char *, const OrtThreadingOptions *, OrtEnv **",
	"DisablePerSessionThreads":                 "OrtSessionOptions *",
	"CreateThreadingOptions":                   "OrtThreadingOptions **",
	"SetGlobalIntraOpNumThreads":               "OrtThreadingOptions *, int",
	"SetGlobalInterOpNumThreads":               "OrtThreadingOptions *, int",
	"SetGlobalSpinControl":                     "OrtThreadingOptions *, int",
	"RegisterCustomOpsLibrary_V2":              "OrtSessionOptions *, const char *",
	"CreateTensorRTProviderOptions":            "OrtTensorRTProviderOptionsV2 **",
	"UpdateTensorRTProviderOptions":            "OrtTensorRTProviderOptionsV2 *, const char *const *, const char *const *, size_t",
	"ReleaseTensorRTProviderOptions":           "void (*)(OrtTensorRTProviderOptionsV2 *)",
	"CreateDnnlProviderOptions":                "OrtDnnlProviderOptions **",
	"UpdateDnnlProviderOptions":                "OrtDnnlProviderOptions *, const char *const *, const char *const *, size_t",

	"SessionOptionsAppendExecutionProvider":             "OrtSessionOptions *, const char *, const char *const *, const char *const *, size_t",
	"SessionOptionsAppendExecutionProvider_Dnnl":        "OrtSessionOptions *, const OrtDnnlProviderOptions *",
	"SessionOptionsAppendExecutionProvider_TensorRT_V2": "OrtSessionOptions *, const OrtTensorRTProviderOptionsV2 *",
	"SessionOptionsAppendExecutionProvider_CUDA_V2":     "OrtSessionOptions *, const OrtCUDAProviderOptionsV2 *",
}

func cType(name string) string {
	signature, ok := signatures[name]
	switch {
	case !ok:
		return "void (*)(Ort" + strings.TrimPrefix(name, "Release") + " *)"
	case strings.Contains(signature, "(*)"):
		return signature
	}
	return "OrtStatus *(*)(" + signature + ")"
}

// TestAgainstHeader reads the constants from api.go, so that none can be left out.
func TestAgainstHeader(t *testing.T) {
	include := filepath.Join(testenv.Peers(t), "include", "onnxruntime", "core", "session")
	_, err := exec.LookPath("cc")
	testenv.Need(t, err == nil, "no C compiler")

	var source strings.Builder
	source.WriteString("#include <stddef.h>\n#include <onnxruntime_c_api.h>\n")
	equal := func(c string, want any) { fmt.Fprintf(&source, "_Static_assert(%s == %v, %q);\n", c, want, c) }

	file, err := parser.ParseFile(token.NewFileSet(), "api.go", nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	functions := 0
	for node := range ast.Preorder(file) {
		spec, ok := node.(*ast.ValueSpec)
		if !ok || spec.Type == nil {
			continue
		}
		name, value := spec.Names[0].Name, spec.Values[0].(*ast.BasicLit).Value
		if spec.Type.(*ast.Ident).Name == "ElementType" {
			equal("ONNX_TENSOR_ELEMENT_DATA_TYPE_"+strings.ToUpper(name), value)
			continue
		}
		if spec.Type.(*ast.Ident).Name == "Optimization" {
			equal("ORT_"+strings.ToUpper(strings.Replace(name, "able", "able_", 1)), value)
			continue
		}
		functions++
		name = strings.NewReplacer("CUDAV2", "_CUDA_V2", "TensorRTV2", "_TensorRT_V2", "ProviderDnnl", "Provider_Dnnl", "V2", "_V2", "CPU", "Cpu").Replace(strings.TrimPrefix(name, "fn"))
		equal("offsetof(OrtApi, "+name+") / sizeof(void *)", value)
		equal(fmt.Sprintf("(%s < %d)", value, tableSize), 1)
		equal(fmt.Sprintf("_Generic(((OrtApi *)0)->%s, %s: 1, default: 0)", name, cType(name)), 1)
	}
	if functions < len(signatures) {
		t.Fatalf("found %d functions in api.go, but there are %d signatures", functions, len(signatures))
	}
	equal("ORT_LOGGING_LEVEL_FATAL", logFatal)
	equal("OrtDeviceAllocator", deviceAllocator)
	equal("OrtMemTypeDefault", memTypeDefault)
	equal("ONNX_TYPE_TENSOR", typeTensor)
	equal("sizeof(enum ONNXType)", 4)
	equal("sizeof(ONNXTensorElementDataType)", unsafe.Sizeof(Float))
	equal("offsetof(OrtApiBase, GetApi)", unsafe.Offsetof(apiBase{}.getAPI))
	equal("offsetof(OrtApiBase, GetVersionString)", unsafe.Offsetof(apiBase{}.getVersionString))
	equal("offsetof(OrtAllocator, version)", unsafe.Offsetof(allocator{}.c.version))
	equal("offsetof(OrtAllocator, Alloc)", unsafe.Offsetof(cAllocator{}.alloc))
	equal("offsetof(OrtAllocator, Free)", unsafe.Offsetof(cAllocator{}.free))
	equal("offsetof(OrtAllocator, Info)", unsafe.Offsetof(cAllocator{}.info))
	equal(fmt.Sprintf("(sizeof(OrtAllocator) <= %d)", unsafe.Sizeof(cAllocator{})), 1)

	cc := exec.Command("cc", "-std=c11", "-fsyntax-only", "-I", include, "-x", "c", "-")
	cc.Stdin = strings.NewReader(source.String())
	if out, err := cc.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}

	keys, err := os.ReadFile(filepath.Join(include, "onnxruntime_session_options_config_keys.h"))
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range []string{keyEnvAllocators, keyStopSpinning, keyBorrowModel} {
		if !strings.Contains(string(keys), `"`+key+`"`) {
			t.Errorf("the header has no key %q", key)
		}
	}
}
