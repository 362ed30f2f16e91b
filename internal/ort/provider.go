package ort

import (
	"cmp"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/text/errtext"
)

// ErrProvider matches the error of a session whose execution provider does not start.
var ErrProvider = errors.New("ONNX Runtime cannot start an execution provider")

// The providers that are added by functions of their own, as [Runtime.FindProvider] spells them.
const (
	CPU      = "CPU"
	CUDA     = "CUDA"
	TensorRT = "Tensorrt"
	Dnnl     = "Dnnl"
)

// A Provider is an execution provider with its options.
type Provider struct {
	Name    string // as [Runtime.FindProvider] returns it
	Options map[string]string
}

// ProviderName shortens a name such as "CUDAExecutionProvider" to "CUDA".
func ProviderName(full string) string { return strings.TrimSuffix(full, "ExecutionProvider") }

// FindProvider returns the short name of a provider that this build has. It takes
// either form of the name, in any letter case.
func (r *Runtime) FindProvider(name string) (short string, ok bool) {
	for _, full := range r.Providers {
		short = ProviderName(full)
		if strings.EqualFold(name, full) || strings.EqualFold(name, short) {
			return short, true
		}
	}
	return "", false
}

// UsesCUDA reports whether the provider runs on a CUDA device.
func (p Provider) UsesCUDA() bool { return p.Name == CUDA || p.Name == TensorRT }

// on returns p for the CUDA device of that index, if it uses one.
func (p Provider) on(index int) Provider {
	if !p.UsesCUDA() {
		return p
	}
	options := map[string]string{"device_id": strconv.Itoa(index)}
	maps.Copy(options, p.Options)
	return Provider{p.Name, options}
}

// optionsAPI is the four functions of a provider whose options are an object.
type optionsAPI struct{ create, update, appendTo, release function }

var optionsAPIs = map[string]optionsAPI{
	CUDA: {
		fnCreateCUDAProviderOptions, fnUpdateCUDAProviderOptions,
		fnSessionOptionsAppendExecutionProviderCUDAV2, fnReleaseCUDAProviderOptions,
	},
	TensorRT: {
		fnCreateTensorRTProviderOptions, fnUpdateTensorRTProviderOptions,
		fnSessionOptionsAppendExecutionProviderTensorRTV2, fnReleaseTensorRTProviderOptions,
	},
	Dnnl: {
		fnCreateDnnlProviderOptions, fnUpdateDnnlProviderOptions,
		fnSessionOptionsAppendExecutionProviderDnnl, fnReleaseDnnlProviderOptions,
	},
}

// namesToAppend holds the providers that SessionOptionsAppendExecutionProvider spells
// unlike the list of available ones.
var namesToAppend = map[string]string{"Xnnpack": "XNNPACK", "Azure": "AZURE", "WebGpu": "WebGPU"}

// appendProvider adds p to a session's options.
func (r *Runtime) appendProvider(options uintptr, p Provider) error {
	if p.Name == CPU {
		return nil // it always comes last
	}
	var keys, values []*byte
	for _, key := range slices.Sorted(maps.Keys(p.Options)) {
		keys = append(keys, dl.CString(key))
		values = append(values, dl.CString(p.Options[key]))
	}
	keyArray := unsafe.Pointer(unsafe.SliceData(keys))
	valueArray := unsafe.Pointer(unsafe.SliceData(values))

	q := sequence{r: r}
	if api, ok := optionsAPIs[p.Name]; ok {
		var object uintptr
		q.call(api.create, uintptr(unsafe.Pointer(&object)))
		if len(keys) > 0 {
			q.call(api.update, object, uintptr(keyArray), uintptr(valueArray), uintptr(len(keys)))
		}
		q.call(api.appendTo, options, object)
		r.release(api.release, object)
	} else {
		name := dl.CString(cmp.Or(namesToAppend[p.Name], p.Name))
		q.call(fnSessionOptionsAppendExecutionProvider, options, uintptr(unsafe.Pointer(name)),
			uintptr(keyArray), uintptr(valueArray), uintptr(len(keys)))
	}
	if q.err != nil {
		return r.providerError(p.Name, q.err)
	}
	return nil
}

// providerError prefers the loader's message, which names a missing library. Some releases
// of the runtime only log that.
func (r *Runtime) providerError(name string, cause error) error {
	if strings.Contains(cause.Error(), "Failed to load") {
		library := filepath.Join(filepath.Dir(r.Path), "libonnxruntime_providers_"+strings.ToLower(name)+".so")
		if _, err := dl.Open(library); err != nil {
			cause = err
		}
	}
	return errtext.Newf(ErrProvider, "ONNX Runtime cannot start %s: %w", name, cause)
}
