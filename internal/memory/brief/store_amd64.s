//go:build !race

#include "textflag.h"

// func storeZero(p *uint32)
TEXT ·storeZero(SB), NOSPLIT, $0-8
	MOVQ p+0(FP), AX
	MOVL $0, (AX)
	RET
