from stagepipe.planner.sources import parse_profile


def profile_with(encoder=1, step=1, decoder=1, steps=4, **keys):
    stages = [
        {"name": "encoder", "times": [{"once_s": encoder}]},
        {"name": "denoiser", "times": [{"step_s": step}]},
        {"name": "decoder", "times": [{"once_s": decoder}]},
    ]
    return parse_profile({"version": 1, "defaults": {"steps": steps}, "stages": stages, **keys}, "test")
