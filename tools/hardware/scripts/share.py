"""PyTorch's side of the DLPack check. It runs inside the Go program."""

import ctypes

import torch

NAME, USED = b"dltensor_versioned", b"used_dltensor_versioned"

api = ctypes.pythonapi
api.PyCapsule_New.restype = ctypes.py_object
api.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
api.PyCapsule_GetPointer.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_SetName.argtypes = [ctypes.py_object, ctypes.c_char_p]


def double_and_answer(lent: int, device: str, slot: int) -> None:
    """Double Go's tensor in place. Then store, at the address slot, a new one with 1 added."""
    theirs = torch.from_dlpack(api.PyCapsule_New(lent, NAME, None))
    assert str(theirs.device) == device, theirs.device
    theirs *= 2
    ours = theirs + 1
    if ours.is_cuda:
        torch.cuda.set_device(ours.device)
        torch.cuda.synchronize()
    capsule = ours.__dlpack__(max_version=(1, 0))
    ctypes.c_void_p.from_address(slot).value = api.PyCapsule_GetPointer(capsule, NAME)
    api.PyCapsule_SetName(capsule, USED)
