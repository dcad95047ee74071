"""Says where a key belongs that was written in the wrong place."""

from stagepipe import schema
from stagepipe.config.keys import Config

_FLAGS = ("host", "port", "state_dir", "log_level", "log_format")
_OF_REQUESTS = {"steps": "num_inference_steps", "duration": "seconds", "frames": "num_frames"}


def misplaced_key(path: schema.KeyPath) -> str | None:
    name = str(path[-1]).replace("-", "_")
    if name in _FLAGS and len(path) == 1:
        return f"unknown key; this is a flag of `stagepipe launch`: --{name.replace('_', '-')}"
    name, here = _OF_REQUESTS.get(name, name), tuple(part for part in path[:-1] if isinstance(part, str))
    known = list(schema.key_paths(Config))
    homes = [key[:-1] for key in known if key[-1] == name]
    if here in homes:
        return f"unknown key; did you mean '{name}'?"
    is_near_miss = any(key[:-1] == here and name in key[-1] for key in known)
    if len(homes) != 1 or is_near_miss or (here and here not in known):
        return None
    (home,) = homes
    place = schema.dotted(("stages", "NAME", *home[1:]) if home[:1] == ("stages",) else home)
    return f"unknown key; '{name}' belongs " + (f"under {place}" if place else "at the top level")
