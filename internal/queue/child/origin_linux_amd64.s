#include "textflag.h"

// void tracer(int sig, siginfo_t *info, void *context), called by the kernel.
// See origin_traced.go.
TEXT tracer<>(SB), NOSPLIT|NOFRAME, $0
	MOVL 8(SI), AX   // si_code
	SHLQ $32, AX
	MOVL 16(SI), CX  // si_pid
	BTSL $31, CX     // unreadBit
	ORQ  CX, AX
	MOVL DI, CX
	LEAQ ·senders(SB), R8
	MOVQ AX, (R8)(CX*8)
	MOVQ ·runtimeHandler(SB), AX
	JMP  AX

DATA ·tracerAddress(SB)/8, $tracer<>(SB)
GLOBL ·tracerAddress(SB), NOPTR, $8
