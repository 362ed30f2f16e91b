#include "textflag.h"

// void tracer(int sig, siginfo_t *info, void *context), called by the kernel.
// See origin_traced.go. Globals are reached by address, since loading one
// directly would use R27, which belongs to the caller.
TEXT tracer<>(SB), NOSPLIT|NOFRAME, $0
	MOVWU 8(R1), R9            // si_code
	MOVWU 16(R1), R10          // si_pid
	ORR   $0x80000000, R10     // unreadBit
	ORR   R9<<32, R10
	MOVWU R0, R9
	MOVD  $·senders(SB), R11
	ADD   R9<<3, R11
	STLR  R10, (R11)
	MOVD  $·runtimeHandler(SB), R16
	MOVD  (R16), R16
	JMP   (R16)

DATA ·tracerAddress(SB)/8, $tracer<>(SB)
GLOBL ·tracerAddress(SB), NOPTR, $8
