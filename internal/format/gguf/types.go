package gguf

import "github.com/berth/berth/internal/memory/dtype"

// plainTypes are the tensor types that have one number an element, by their code.
var plainTypes = map[uint32]dtype.DType{
	0: dtype.Float32, 1: dtype.Float16, 30: dtype.BFloat16, 28: dtype.Float64,
	24: dtype.Int8, 25: dtype.Int16, 26: dtype.Int32, 27: dtype.Int64,
}

// A blockType stores each run of so many values of a row in so many bytes.
type blockType struct {
	name          string
	values, bytes int
}

// blockTypes are the quantised types, by their code, as the gguf package has them.
var blockTypes = map[uint32]blockType{
	2:  {"Q4_0", 32, 18},
	3:  {"Q4_1", 32, 20},
	6:  {"Q5_0", 32, 22},
	7:  {"Q5_1", 32, 24},
	8:  {"Q8_0", 32, 34},
	9:  {"Q8_1", 32, 40},
	10: {"Q2_K", 256, 84},
	11: {"Q3_K", 256, 110},
	12: {"Q4_K", 256, 144},
	13: {"Q5_K", 256, 176},
	14: {"Q6_K", 256, 210},
	15: {"Q8_K", 256, 292},
	16: {"IQ2_XXS", 256, 66},
	17: {"IQ2_XS", 256, 74},
	18: {"IQ3_XXS", 256, 98},
	19: {"IQ1_S", 256, 50},
	20: {"IQ4_NL", 32, 18},
	21: {"IQ3_S", 256, 110},
	22: {"IQ2_S", 256, 82},
	23: {"IQ4_XS", 256, 136},
	29: {"IQ1_M", 256, 56},
	34: {"TQ1_0", 256, 54},
	35: {"TQ2_0", 256, 66},
	39: {"MXFP4", 32, 17},
	40: {"NVFP4", 64, 36},
	41: {"Q1_0", 128, 18},
}
