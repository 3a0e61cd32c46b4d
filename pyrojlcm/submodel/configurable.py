"""Objects that are saved as their constructor's arguments: gates and baseline hazards."""

import inspect
import json
from typing import Any, ClassVar

from pyrojlcm.errors import DataError


class Configurable:
    """An object that ``type(self)(**self.get_config())`` reconstructs.

    Attributes
    ----------
    label
        Its name in results; by default the name of the class.
    """

    label: ClassVar[str]
    _attribute_by_argument: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.label = vars(cls).get("label", cls.__name__)

    @property
    def is_builtin(self) -> bool:
        """Whether this package defines the class, so that a saved file needs no code from the user."""
        return type(self).__module__.startswith("pyrojlcm.")

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON-serializable data; by default, the attributes of their names."""
        config = {}
        for name in inspect.signature(type(self)).parameters:
            attribute = self._attribute_by_argument.get(name, name)
            if not hasattr(self, attribute):
                raise DataError(
                    f"{type(self).__name__} does not store its constructor argument {name!r} as self.{attribute}. "
                    "Store it, or override get_config."
                )
            config[name] = getattr(self, attribute)
        return config

    def __repr__(self) -> str:
        try:
            return format_constructor_call(type(self).__name__, self.get_config())
        except DataError:
            return f"{type(self).__name__}(...)"


def format_constructor_call(class_name: str, config: dict[str, Any]) -> str:
    return f"{class_name}({', '.join(f'{name}={value!r}' for name, value in config.items())})"


def serialize_config(instance: Configurable) -> dict[str, Any]:
    """Return ``instance.get_config()`` as a saved file would, after checking that it reconstructs the instance."""
    class_name, config = type(instance).__name__, instance.get_config()
    try:
        serialized = json.loads(json.dumps(config, allow_nan=False))
        restored = json.loads(json.dumps(type(instance)(**serialized).get_config()))
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{class_name}.get_config() must return the constructor's arguments as a JSON-serializable dict, "
            f"got {config!r}: {error}"
        ) from error
    if restored != serialized:
        raise DataError(f"{class_name}(**config).get_config() must equal config={serialized!r}, got {restored!r}.")
    return serialized
