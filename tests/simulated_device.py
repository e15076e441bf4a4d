"""A device that computes on the CPU but is as strict as CUDA: it rejects mixed devices, and gives no NumPy array.

Registering it changes PyTorch for the whole process, so it is imported only in a process of its own.
"""

from collections import Counter

import torch
from torch.utils import _pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated:0")
transfer_counts = Counter()
"""The number of elements that were copied "to_device" and "to_host"."""
aten = torch.ops.aten


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            cpu_tensor.stride(),
            cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=DEVICE,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return SimulatedTensor(inner["cpu_tensor"])

    def __repr__(self):
        return f"OnDevice({self.cpu_tensor})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        stays_on_device = torch.device(kwargs.pop("device", None) or DEVICE).type != "cpu"
        if operator is aten.copy_.default:
            if args[0].device != args[1].device:
                transfer_counts["to_host" if args[0].is_cpu else "to_device"] += args[1].numel()
        elif not stays_on_device:
            transfer_counts["to_host"] += args[0].numel()
        else:
            takes_any_index = operator.overloadpacket in (
                aten.index,
                aten.index_put,
                aten.index_put_,
                aten._index_put_impl_,
            )
            for value in _pytree.tree_leaves((args[0], args[2:]) if takes_any_index else (args, kwargs)):
                if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
                    raise RuntimeError(f"{operator} expected all tensors to be on the same device")
        cpu_args, cpu_kwargs = _pytree.tree_map_only(cls, lambda value: value.cpu_tensor, (args, kwargs))
        if operator is aten.convolution_overrideable.default:
            operator = aten.convolution.default
        result = operator(*cpu_args, **cpu_kwargs)
        if operator._schema.is_mutable and result is cpu_args[0]:
            return args[0]
        return _pytree.tree_map_only(torch.Tensor, cls, result) if stays_on_device else result


_library = torch.library.Library("aten", "IMPL")
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    *(getattr(aten.arange, overload) for overload in ("default", "start", "start_step")),
):
    _library.impl(
        _factory,
        lambda *args, _factory=_factory, **kwargs: SimulatedTensor(_factory(*args, **kwargs | {"device": "cpu"})),
        "PrivateUse1",
    )
_library.impl("_copy_from", lambda source, target, *_: (target.cpu_tensor.copy_(source), target)[1], "PrivateUse1")
