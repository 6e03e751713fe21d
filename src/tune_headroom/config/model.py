"""The settings, as frozen models."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tune_headroom.config import values
from tune_headroom.config.errors import ConfigError, Problem, quote
from tune_headroom.config.sizes import PoolRule, Size
from tune_headroom.config.yaml_file import YamlFile
from tune_headroom.units import KiB


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **settings: Any) -> None:
        # An empty key or section means the default.
        known = type(self).model_fields
        given = {k: v for k, v in settings.items() if v is not None or k not in known}
        try:
            super().__init__(**given)
        except ValidationError as error:
            problems = list(self._problems(error))
            # A newer format's other settings may well be right.
            about_version = [p for p in problems if p.keys == ("version",) and "version" in known]
            raise ConfigError(*(about_version or problems)) from None

    @classmethod
    def _problems(cls, error: ValidationError) -> Iterator[Problem]:
        for detail in error.errors():
            key, cause = str(detail["loc"][0]), detail.get("ctx", {}).get("error")
            value = quote(detail["input"])
            if isinstance(cause, ConfigError):
                yield from (replace(inner, keys=(key, *inner.keys)) for inner in cause.problems)
            elif detail["type"] == "extra_forbidden":
                yield Problem(f"unknown setting, given {value}; {cls._remedy(key)}", (key,))
            else:
                yield Problem(f"{value} {cause or detail['msg']}", (key,))

    @classmethod
    def _remedy(cls, unknown: str) -> str:
        if unknown in PoolSettings.model_fields:
            return "indent it under host or gpu"
        if unknown in HeadroomConfig.model_fields:
            return "move it to the top level"
        known = list(cls.model_fields)
        if close := difflib.get_close_matches(unknown[:60].lower(), known, n=1):
            return f"did you mean {close[0]}?"
        return f"the settings here are {', '.join(known)}"

    def __getstate__(self) -> dict[str, Any]:
        return dict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Settings that were left out, or added after the pickle was made, take their defaults.
        given = {name: value for name, value in state.items() if value is not None}
        super().__setstate__(BaseModel.__getstate__(self.model_construct(**given)))


class PoolSettings(_Section):
    """Settings for one kind of pool: each node's host memory, or each card."""

    limit: values.Limit | None = Field(
        default=None, description="The most that this sweep's trials may hold in one pool."
    )
    reserve: values.Reserve | None = Field(
        default=None, description="Memory kept free below the tightest limit."
    )
    hint: values.Hint | None = Field(default=None, description="A first guess at one trial's peak.")

    @property
    def rule(self) -> PoolRule:
        return PoolRule(self.limit, self.reserve)

    def hint_bytes(self, config: Mapping[str, Any]) -> int | None:
        """The guess for a trial with this config, if any. A hint function's own errors pass."""
        guess = self.hint(config) if callable(self.hint) else self.hint
        if guess is None:
            return None
        # A formula may well give under 1 MiB for a small config; that is not a missing unit.
        is_bytes = isinstance(guess, Real) and float(guess) >= KiB
        try:
            size: Size = values.read_absolute_size(f"{guess}B" if is_bytes else guess)
        except ValueError as error:
            text = f"the function returned {quote(guess)}, which {error}"
            raise ConfigError(Problem(text, ("hint",))) from None
        return size.count


class HeadroomConfig(_Section):
    """The settings of tune-headroom. Each one is optional."""

    version: values.Version = Field(
        default=values.FORMAT_VERSION, description="The version of the settings format."
    )
    mode: values.Mode = Field(
        default="enforce", description="Whether to act, or only to measure and journal."
    )
    host: PoolSettings = Field(default_factory=PoolSettings, description="Each node's memory.")
    gpu: PoolSettings = Field(default_factory=PoolSettings, description="Each card's memory.")
    warm_start: values.WarmStart = Field(
        default=True,
        description="Whether first guesses come from the latest matching sweep, or from which one.",
    )
    wait_timeout: values.Duration | None = Field(
        default=None, description="How long the sweep may wait with nothing running."
    )
    fork: values.Switch = Field(
        default=True, description="Whether actors start as forks of a process that has loaded Ray."
    )
    gpu_guard: values.Switch = Field(
        default=True,
        description="Whether PyTorch and CuPy trials that share a card wait for its memory.",
    )

    @field_validator("host", "gpu", mode="before")
    @classmethod
    def _read_section(cls, value: object) -> PoolSettings:
        if isinstance(value, PoolSettings):
            return value
        if not isinstance(value, Mapping):
            raise ValueError("is not a section; put settings under it, such as `limit: 24GiB`")
        return PoolSettings(**_with_text_keys(value))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "HeadroomConfig":
        """Read a YAML file. A ConfigError gives the file, line, value and remedy."""
        location = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser can raise)
        file = YamlFile(location)
        settings = {} if file.content is None else file.content
        if not isinstance(settings, dict):
            text = f"{quote(settings)} is not a set of settings; write `key: value` lines"
            raise ConfigError(file.place(Problem(text)))
        if isinstance(settings.get("warm_start"), str):
            settings["warm_start"] = values.locate(settings["warm_start"], location.parent)
        try:
            return cls(**settings)
        except ConfigError as error:
            placed = sorted(map(file.place, error.problems), key=lambda p: p.line or 0)
            raise ConfigError(*placed) from None

    @classmethod
    def coerce(
        cls, value: "HeadroomConfig | Mapping[str, Any] | str | os.PathLike[str] | None"
    ) -> "HeadroomConfig":
        """Make a config of whatever a `config=` argument accepts."""
        if value is None:
            return cls()
        if isinstance(value, HeadroomConfig):
            return value
        if isinstance(value, Mapping):
            return cls(**_with_text_keys(value))
        if isinstance(value, str | os.PathLike):
            return cls.from_yaml(value)
        text = f"{quote(value)} is not usable; pass a YAML file's path, a dict or a HeadroomConfig"
        raise ConfigError(Problem(text, ("config",)))


def _with_text_keys(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in settings.items()}
