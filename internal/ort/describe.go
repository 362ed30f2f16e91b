package ort

import (
	"math"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// A Port is an input or output of a model.
type Port struct {
	Name       string
	Type       ElementType // 0 unless the port is a plain tensor
	Shape      []int       // -1 where dynamic; empty for a scalar and for an unknown rank alike
	Dims       []string    // the names of dynamic dimensions, where they have any
	HasDefault bool        // it is an input that a weight of the same name stands in for

	cName *byte
}

// Metadata is what a model says about itself.
type Metadata struct {
	Producer    string
	GraphName   string
	Domain      string
	Description string
	Version     int64
	Custom      map[string]string
}

// describe reads the session's ports and metadata.
func (s *Session) describe() error {
	q := sequence{r: s.r}
	s.Inputs = q.ports(s.handle, fnSessionGetInputCount, fnSessionGetInputName, fnSessionGetInputTypeInfo)
	withDefaults := q.ports(s.handle, fnSessionGetOverridableInitializerCount, fnSessionGetOverridableInitializerName,
		fnSessionGetOverridableInitializerTypeInfo)
	for _, p := range withDefaults {
		p.HasDefault = true
		s.Inputs = append(s.Inputs, p)
	}
	s.Outputs = q.ports(s.handle, fnSessionGetOutputCount, fnSessionGetOutputName, fnSessionGetOutputTypeInfo)
	s.Metadata = q.metadata(s.handle)
	return q.err
}

func (s *sequence) ports(session uintptr, getCount, getName, getTypeInfo function) []Port {
	var n uintptr
	s.call(getCount, session, uintptr(unsafe.Pointer(&n)))
	ports := make([]Port, n)
	for i := range n {
		p := &ports[i]
		var name, info uintptr
		s.call(getName, session, i, s.r.builtin, uintptr(unsafe.Pointer(&name)))
		p.Name = s.takeString(name)
		p.cName = dl.CString(p.Name)
		s.call(getTypeInfo, session, i, uintptr(unsafe.Pointer(&info)))
		s.readType(info, p)
		s.r.release(fnReleaseTypeInfo, info)
	}
	return ports
}

// readType fills p in from an OrtTypeInfo, if that is a tensor's.
func (s *sequence) readType(info uintptr, p *Port) {
	var kind int32
	s.call(fnGetOnnxTypeFromTypeInfo, info, uintptr(unsafe.Pointer(&kind)))
	if kind != typeTensor {
		return
	}
	var tensor uintptr
	s.call(fnCastTypeInfoToTensorInfo, info, uintptr(unsafe.Pointer(&tensor)))
	s.call(fnGetTensorElementType, tensor, uintptr(unsafe.Pointer(&p.Type)))
	p.Shape = s.shape(tensor)
	names := make([]uintptr, len(p.Shape))
	s.call(fnGetSymbolicDimensions, tensor, uintptr(unsafe.Pointer(unsafe.SliceData(names))), uintptr(len(names)))
	for _, name := range names {
		p.Dims = append(p.Dims, dl.GoString(name))
	}
}

// shape reads an OrtTensorTypeAndShapeInfo's dimensions. The result is never nil.
func (s *sequence) shape(info uintptr) []int {
	var rank uintptr
	s.call(fnGetDimensionsCount, info, uintptr(unsafe.Pointer(&rank)))
	dims := make([]int64, rank)
	s.call(fnGetDimensions, info, uintptr(unsafe.Pointer(unsafe.SliceData(dims))), rank)
	shape := make([]int, rank)
	for i, d := range dims {
		shape[i] = int(d)
	}
	return shape
}

func (s *sequence) metadata(session uintptr) Metadata {
	var object uintptr
	s.call(fnSessionGetModelMetadata, session, uintptr(unsafe.Pointer(&object)))
	defer s.r.release(fnReleaseModelMetadata, object)
	get := func(f function) string {
		var text uintptr
		s.call(f, object, s.r.builtin, uintptr(unsafe.Pointer(&text)))
		return s.takeString(text)
	}
	m := Metadata{
		Producer:    get(fnModelMetadataGetProducerName),
		GraphName:   get(fnModelMetadataGetGraphName),
		Domain:      get(fnModelMetadataGetDomain),
		Description: get(fnModelMetadataGetDescription),
		Custom:      map[string]string{},
	}
	s.call(fnModelMetadataGetVersion, object, uintptr(unsafe.Pointer(&m.Version)))
	if m.Version == math.MaxInt64 { // the runtime's word for none
		m.Version = 0
	}

	var keys uintptr
	var n int64
	s.call(fnModelMetadataGetCustomMetadataMapKeys, object, s.r.builtin, uintptr(unsafe.Pointer(&keys)), uintptr(unsafe.Pointer(&n)))
	for _, key := range unsafe.Slice((*uintptr)(dl.Pointer(keys)), n) {
		var value uintptr
		s.call(fnModelMetadataLookupCustomMetadataMap, object, s.r.builtin, key, uintptr(unsafe.Pointer(&value)))
		m.Custom[s.takeString(key)] = s.takeString(value)
	}
	s.call(fnAllocatorFree, s.r.builtin, keys)
	return m
}
