"""Module: a tree of parameters, buffers and other modules, which are all plain attributes."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from hpctensor.autograd.transforms import no_grad, no_sync
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.assign import assign
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.nn.hooks import Hook, RemovableHandle, register
from hpctensor.nn.parameter import Parameter, converted
from hpctensor_kernels.dtypes import is_float, parse_dtype

T = TypeVar("T")


class IncompatibleKeys(NamedTuple):
    """What :meth:`Module.load_state_dict` did not find, and what it did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base of all layers and models, with PyTorch's methods.

    A subclass makes its parameters and sublayers attributes, and defines ``forward``. Every rank
    must build and call it in the same way.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module).update(_training=True, _persistent={}, _pre_hooks=[], _hooks=[])
        return module

    _training: bool
    #: The names of the buffers, and whether each is in the state dict.
    _persistent: dict[str, bool]
    _pre_hooks: list[RemovableHandle]
    _hooks: list[RemovableHandle]
    #: The attributes that ``repr`` shows.
    _shown: tuple[str, ...] = ()

    def __init__(self) -> None:
        pass

    @property
    def training(self) -> bool:
        """Whether the module is in training mode."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        need_values("switching between train and eval")
        self._training = mode

    def _undefined(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    forward: Callable[..., Any] = _undefined

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run ``forward``, between the hooks."""
        for handle in tuple(self._pre_hooks):
            if handle.with_kwargs:
                args, kwargs = handle.hook(self, args, kwargs) or (args, kwargs)
            elif (changed := handle.hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*args, **kwargs)
        for handle in tuple(self._hooks):
            changed = handle.hook(self, args, *[kwargs] * handle.with_kwargs, result)
            result = result if changed is None else changed
        return result

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, args)`` before ``forward``. It may return other arguments."""
        return register(self._pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call ``hook(module, args, result)`` after ``forward``. It may return another result."""
        return register(self._hooks, hook, prepend, with_kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        kinds = [kind for kind in (Parameter, Module) if isinstance(old, kind)]
        if isinstance(value, Parameter | Module):
            self._persistent.pop(name, None)
        elif value is not None:
            if kinds:
                raise TypeError(
                    f"{name!r} is a {kinds[0].__name__}, and can't become a {type(value).__name__}"
                )
            if name in self._persistent and not isinstance(value, DTensor):
                raise TypeError(
                    f"the buffer {name!r} takes a tensor or None, not a {type(value).__name__}"
                )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._persistent.pop(name, None)

    def _add(self, name: str, value: Any, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"{name!r} must be a {kind.__name__} or None, not a {type(value).__name__}"
            )
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        old = getattr(self, name, None)
        if not name or "." in name or not (old is None or isinstance(old, kind)):
            raise KeyError(f"the name {name!r} is empty, has a dot, or is another attribute's")
        setattr(self, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Make a parameter an attribute."""
        self._add(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Make a tensor part of the state, but no parameter. A NumPy array is copied, replicated."""
        tensor = as_tensor(tensor.copy()) if isinstance(tensor, np.ndarray) else tensor
        self._add(name, tensor, DTensor)
        self._persistent[name] = persistent

    def add_module(self, name: str, module: "Module | None") -> None:
        """Make a module an attribute."""
        self._add(name, module, Module)

    def get_submodule(self, target: str) -> "Module":
        """Return the module with a dotted name."""
        module = self
        for name in target.split(".") if target else ():
            child = vars(module).get(name)
            if not isinstance(child, Module):
                raise AttributeError(f"{type(module).__name__} has no sublayer {name!r}")
            module = child
        return module

    def get_parameter(self, target: str) -> Parameter:
        """Return the parameter with a dotted name."""
        path, _, name = target.rpartition(".")
        found = vars(self.get_submodule(path)).get(name)
        if not isinstance(found, Parameter):
            raise AttributeError(f"{type(self).__name__} has no parameter {target!r}")
        return found

    def _own(self, kind: type[T]) -> list[tuple[str, T]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, DTensor]]:
        return [(name, value) for name, value in self._own(DTensor) if name in self._persistent]

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """Yield the modules directly below this one, each once, with their names."""
        return _distinct(self._own(Module), True)

    def named_modules(
        self, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """Yield this module and all below it, with their dotted names."""

        def walk(name: str, module: Module, above: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
            yield name, module
            for key, child in module._own(Module):
                if id(child) not in above:
                    yield from walk(_dotted(name, key), child, (*above, id(child)))

        return _distinct(walk(prefix, self, (id(self),)), remove_duplicate)

    def _members(
        self, own: Callable[["Module"], list[tuple[str, T]]], prefix: str, recurse: bool, once: bool
    ) -> Iterator[tuple[str, T]]:
        modules = self.named_modules(prefix, once) if recurse else [(prefix, self)]
        named = ((_dotted(path, name), x) for path, module in modules for name, x in own(module))
        return _distinct(named, once)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their dotted names. A tied one comes once, by its first name."""
        return self._members(lambda m: m._own(Parameter), prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, DTensor]]:
        """Yield the buffers with their dotted names."""
        return self._members(Module._own_buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator["Module"]:
        """Yield the modules directly below this one."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator["Module"]:
        """Yield this module and all below it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield the parameters, tied ones once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[DTensor]:
        """Yield the buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        """Call a function on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch statistics on, or off."""
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Do ``train(False)``."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the parameters, or thaw them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad[...] = 0

    def no_sync(self) -> AbstractContextManager[None]:
        """Return ``ht.no_sync`` for this module's parameters, whose gradients are then reduced once."""
        return no_sync(self.parameters())

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Cast the floating-point state, or move all of it to another mesh, in place.

        The one positional argument may be either. A move is collective over both meshes. It keeps
        the placements if the meshes have equally many axes, and replicates otherwise. The device
        may also be "cpu" or "cuda": then each tensor keeps its layout, and no data is sent.
        """
        named = isinstance(device, str) and device.partition(":")[0] in ("cpu", "cuda")
        if not named and not isinstance(device, ProcessMesh | None):
            if dtype is not None:
                raise TypeError(
                    f"to: the device must be a ProcessMesh, 'cpu' or 'cuda', not {device!r}"
                )
            device, dtype = None, device
        if dtype is not None and not is_float(parse_dtype(dtype)):
            raise TypeError(f"to: the dtype must be floating-point, not {parse_dtype(dtype)}")

        def wanted(x: DTensor) -> DTensorSpec:
            spec = x.spec.replace(dtype=dtype if is_float(x.dtype) else None, partial=())
            if named:
                return DTensorSpec.of(x.mesh.on(device), spec.splits, spec.dtype)
            if device in (None, x.mesh):
                return spec
            if device.ndim == x.mesh.ndim:
                return DTensorSpec(device, spec.placements, spec.shape, spec.dtype)
            return DTensorSpec.replicated(device, spec.shape, spec.dtype)

        for parameter in self.parameters():
            parameter._become(wanted(parameter))
        moved = {
            id(x): (x, converted(x, wanted(x))) for x in self.buffers() if wanted(x) is not x.spec
        }
        for module in self.modules():
            vars(module).update(
                {k: moved[id(x)][1] for k, x in module._own_buffers() if id(x) in moved}
            )
        return self

    def bfloat16(self) -> Self:
        """Cast the floating-point state to bfloat16, in place."""
        return self.to("bfloat16")

    def half(self) -> Self:
        """Cast the floating-point state to float16, in place."""
        return self.to("float16")

    def double(self) -> Self:
        """Cast the floating-point state to float64."""
        return self.to(np.float64)

    def float(self) -> Self:
        """Cast the floating-point state to float32."""
        return self.to(np.float32)

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, DTensor]:
        """Return the parameters and persistent buffers by name, sharing their memory and layouts.

        A tied parameter is there under each of its names. Nothing communicates.
        """

        def own(module: Module) -> list[tuple[str, DTensor]]:
            kept = [(name, x) for name, x in module._own_buffers() if module._persistent[name]]
            return [*module._own(Parameter), *kept]

        named = self._members(own, "", True, False)
        return {prefix + name: x if keep_vars else x.detach() for name, x in named}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values in, from NumPy arrays or tensors in any layout. The module keeps its layouts.

        Everything is checked first, so after an error nothing has changed. Tensors that are laid
        out otherwise communicate.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict takes a mapping, not a {type(state_dict).__name__}")
        own, state_dict = self.state_dict(keep_vars=True), dict(state_dict)
        for name, module in self.named_modules(remove_duplicate=False):
            module._translate(state_dict, _dotted(name, ""))
        keys = IncompatibleKeys(
            [key for key in own if key not in state_dict],
            [key for key in state_dict if key not in own],
        )
        faults = [
            f"{what} keys: {', '.join(map(repr, names))}"
            for what, names in zip(("missing", "unexpected"), keys, strict=True)
            if strict and names
        ]
        pairs: list[tuple[DTensor, Any]] = []
        for key in (key for key in own if key in state_dict):
            target, value = own[key], state_dict[key]
            value = value if isinstance(value, DTensor) else np.asarray(value)
            if value.shape != target.shape:
                faults.append(
                    f"{key!r} has shape {value.shape}, but the module's has {target.shape}"
                )
            elif not np.can_cast(value.dtype, target.dtype, "same_kind"):
                faults.append(
                    f"{key!r} has dtype {value.dtype}, but the module's has {target.dtype}"
                )
            elif not target._writeable:
                faults.append(f"the module's {key!r} is read-only")
            pairs.append((target, as_tensor(value, target.mesh) if not faults else value))
        if faults:
            raise RuntimeError(
                "\n  ".join([f"can't load this state into {type(self).__name__}:", *faults])
            )
        ours = {target._shared().family for target, _ in pairs}
        with no_grad():
            # A value that is part of the module's own state must be read before anything is written.
            pairs = [(x, v.copy() if v._buffer.family in ours else v) for x, v in pairs]
            for target, value in pairs:
                assign(target, value if value.mesh is target.mesh else value.reshard(target.spec))
        return keys

    def _translate(self, state: dict[str, Any], prefix: str) -> None:
        """Rewrite the entries that hold this module's state in another form than its own."""

    def extra_repr(self) -> str:
        """Return the settings that ``repr`` shows."""
        values = {name: getattr(self, name) for name in self._shown}
        if "bias" in values:
            values["bias"] = values["bias"] is not None
        return ", ".join(f"{name}={value!r}" for name, value in values.items())

    def __repr__(self) -> str:
        name, extra = type(self).__name__, self.extra_repr()
        children = [f"({key}): {child!r}" for key, child in self._own(Module)]
        if not children:
            return f"{name}({extra})"
        body = textwrap.indent("\n".join(filter(None, [extra, *children])), "  ")
        return f"{name}(\n{body}\n)"


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, T]], once: bool) -> Iterator[tuple[str, T]]:
    seen: dict[int, T] = {}
    for name, value in named:
        if not (once and id(value) in seen):
            seen[id(value)] = value
            yield name, value
