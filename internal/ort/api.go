// Package ort binds ONNX Runtime's C API and finds its library.
//
// The API is one table of function pointers that only ever grows, so a function
// has the same index in every release. A test compiles the indices, constants and
// layouts in this file against the runtime's header.
package ort

import "structs"

// apiVersion is the oldest API that has all we use: ONNX Runtime 1.16, where an
// environment's allocators became keyed by device.
const apiVersion = 16

// A function is an index into OrtApi.
type function int

const (
	fnGetErrorMessage                                 function = 2
	fnDisableTelemetryEvents                          function = 6
	fnCreateSession                                   function = 7
	fnCreateSessionFromArray                          function = 8
	fnRun                                             function = 9
	fnCreateSessionOptions                            function = 10
	fnDisableMemPattern                               function = 17
	fnDisableCPUMemArena                              function = 19
	fnSetSessionLogSeverityLevel                      function = 22
	fnSetSessionGraphOptimizationLevel                function = 23
	fnSetIntraOpNumThreads                            function = 24
	fnSessionGetInputCount                            function = 30
	fnSessionGetOutputCount                           function = 31
	fnSessionGetOverridableInitializerCount           function = 32
	fnSessionGetInputTypeInfo                         function = 33
	fnSessionGetOutputTypeInfo                        function = 34
	fnSessionGetOverridableInitializerTypeInfo        function = 35
	fnSessionGetInputName                             function = 36
	fnSessionGetOutputName                            function = 37
	fnSessionGetOverridableInitializerName            function = 38
	fnCreateRunOptions                                function = 39
	fnRunOptionsSetTerminate                          function = 46
	fnRunOptionsUnsetTerminate                        function = 47
	fnCreateTensorWithDataAsOrtValue                  function = 49
	fnGetTensorMutableData                            function = 51
	fnGetStringTensorDataLength                       function = 53
	fnGetStringTensorContent                          function = 54
	fnCastTypeInfoToTensorInfo                        function = 55
	fnGetOnnxTypeFromTypeInfo                         function = 56
	fnGetTensorElementType                            function = 60
	fnGetDimensionsCount                              function = 61
	fnGetDimensions                                   function = 62
	fnGetSymbolicDimensions                           function = 63
	fnGetTensorTypeAndShape                           function = 65
	fnCreateMemoryInfo                                function = 68
	fnAllocatorFree                                   function = 76
	fnGetAllocatorWithDefaultOptions                  function = 78
	fnReleaseStatus                                   function = 93
	fnReleaseMemoryInfo                               function = 94
	fnReleaseSession                                  function = 95
	fnReleaseValue                                    function = 96
	fnReleaseRunOptions                               function = 97
	fnReleaseTypeInfo                                 function = 98
	fnReleaseTensorTypeAndShapeInfo                   function = 99
	fnReleaseSessionOptions                           function = 100
	fnSessionGetModelMetadata                         function = 111
	fnModelMetadataGetProducerName                    function = 112
	fnModelMetadataGetGraphName                       function = 113
	fnModelMetadataGetDomain                          function = 114
	fnModelMetadataGetDescription                     function = 115
	fnModelMetadataLookupCustomMetadataMap            function = 116
	fnModelMetadataGetVersion                         function = 117
	fnReleaseModelMetadata                            function = 118
	fnCreateEnvWithGlobalThreadPools                  function = 119
	fnDisablePerSessionThreads                        function = 120
	fnCreateThreadingOptions                          function = 121
	fnReleaseThreadingOptions                         function = 122
	fnModelMetadataGetCustomMetadataMapKeys           function = 123
	fnGetAvailableProviders                           function = 125
	fnReleaseAvailableProviders                       function = 126
	fnAddSessionConfigEntry                           function = 130
	fnRunWithBinding                                  function = 133
	fnCreateIoBinding                                 function = 134
	fnReleaseIoBinding                                function = 135
	fnBindInput                                       function = 136
	fnBindOutput                                      function = 137
	fnBindOutputToDevice                              function = 138
	fnGetBoundOutputValues                            function = 140
	fnSetGlobalIntraOpNumThreads                      function = 147
	fnSetGlobalInterOpNumThreads                      function = 148
	fnSetGlobalSpinControl                            function = 149
	fnAddInitializer                                  function = 150
	fnSessionOptionsAppendExecutionProviderTensorRTV2 function = 170
	fnCreateTensorRTProviderOptions                   function = 171
	fnUpdateTensorRTProviderOptions                   function = 172
	fnReleaseTensorRTProviderOptions                  function = 174
	fnRegisterAllocator                               function = 176
	fnUnregisterAllocator                             function = 177
	fnSessionOptionsAppendExecutionProviderCUDAV2     function = 204
	fnCreateCUDAProviderOptions                       function = 205
	fnUpdateCUDAProviderOptions                       function = 206
	fnReleaseCUDAProviderOptions                      function = 208
	fnSessionOptionsAppendExecutionProvider           function = 216
	fnRegisterCustomOpsLibraryV2                      function = 228
	fnSessionOptionsAppendExecutionProviderDnnl       function = 239
	fnCreateDnnlProviderOptions                       function = 240
	fnUpdateDnnlProviderOptions                       function = 241
	fnReleaseDnnlProviderOptions                      function = 243

	tableSize = 244
)

const (
	logFatal        = 4 // ORT_LOGGING_LEVEL_FATAL: errors are returned, so they need no printing
	deviceAllocator = 0 // OrtDeviceAllocator
	memTypeDefault  = 0 // OrtMemTypeDefault
	typeTensor      = 1 // ONNX_TYPE_TENSOR
)

const (
	keyEnvAllocators = "session.use_env_allocators"
	keyStopSpinning  = "session.force_spinning_stop"
	keyBorrowModel   = "session.use_ort_model_bytes_directly"
)

// An Optimization is a GraphOptimizationLevel.
type Optimization int32

// The levels, each of which includes those before it.
const (
	DisableAll     Optimization = 0
	EnableBasic    Optimization = 1
	EnableExtended Optimization = 2
	EnableAll      Optimization = 99
)

// An ElementType is an ONNXTensorElementDataType, which is also the number that a
// model file stores.
type ElementType int32

// The element types that berth has too, with strings and the 4-bit types of weights.
const (
	Float          ElementType = 1
	Uint8          ElementType = 2
	Int8           ElementType = 3
	Uint16         ElementType = 4
	Int16          ElementType = 5
	Int32          ElementType = 6
	Int64          ElementType = 7
	String         ElementType = 8
	Bool           ElementType = 9
	Float16        ElementType = 10
	Double         ElementType = 11
	Uint32         ElementType = 12
	Uint64         ElementType = 13
	Complex64      ElementType = 14
	Complex128     ElementType = 15
	BFloat16       ElementType = 16
	Float8E4M3FN   ElementType = 17
	Float8E4M3FNUZ ElementType = 18
	Float8E5M2     ElementType = 19
	Float8E5M2FNUZ ElementType = 20
	Uint4          ElementType = 21
	Int4           ElementType = 22
)

// apiBase is OrtApiBase.
type apiBase struct {
	_                structs.HostLayout
	getAPI           uintptr
	getVersionString uintptr
}

// cAllocator is OrtAllocator.
type cAllocator struct {
	_       structs.HostLayout
	version uint32
	alloc   uintptr
	free    uintptr
	info    uintptr
	_       [8]uintptr // optional functions of later versions, all null
}
