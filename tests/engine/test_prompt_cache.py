"""The prompt cache, with the demo model."""

import uuid

SMALL = {"size": "32x32", "num_frames": 5, "num_inference_steps": 2}


def unique(words="a red circle moving left"):
    return f"{words} {uuid.uuid4().hex}"


def run(demo, prompt, **fields):
    """The job, its bytes, and whether the encoder had it."""
    job = demo.submit(prompt, **SMALL | fields)
    content = demo.content(job)
    return demo.job(job), content, bool(demo.steering.steps("encoder", job))


def entries(demo):
    return {path: path.stat().st_mtime_ns for path in (demo.state / "cache").iterdir()}


def test_a_hit_skips_the_encoder_and_equals_a_miss_warnings_and_all(demo):
    prompt, hits = unique("a red circle " * 300), demo.metric("cache_hits_total")
    (miss, expected, was_encoded), (hit, content, was_encoded_again) = run(demo, prompt), run(demo, prompt)
    assert (was_encoded, was_encoded_again, demo.metric("cache_hits_total")) == (True, False, hits + 1)
    assert content == expected and hit["warnings"] == miss["warnings"] and "was cut" in hit["warnings"][0]
    assert hit["stage_durations"]["encoder"] == 0
    assert not run(demo, prompt, seed=2, guidance_scale=3)[2] and not run(demo, prompt, guidance_scale=1)[2]
    assert run(demo, prompt, negative_prompt=unique())[2]


def test_a_negative_prompt_is_encoded_once(demo):
    negative = unique("blue")
    before = entries(demo)
    run(demo, unique(), negative_prompt=negative)
    first = entries(demo)
    run(demo, unique(), negative_prompt=negative)
    assert len(first) == len(before) + 2 and len(entries(demo)) == len(first) + 1
    assert entries(demo).items() >= first.items()


def test_a_damaged_or_lost_entry_is_a_miss(demo):
    before, prompt, negative = entries(demo), unique(), unique("blue")
    _, expected, _ = run(demo, prompt, negative_prompt=negative)
    damaged, lost = entries(demo).keys() - before.keys()
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff\xff")
    lost.unlink()
    assert [run(demo, prompt, negative_prompt=negative)[1:] for _ in range(2)] == [(expected, True), (expected, False)]
