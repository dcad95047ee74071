import pytest
import torch
from msgspec.structs import replace

from stagepipe import OmniPayload, PayloadError
from stagepipe.payload import packing
from stagepipe.payload.flat import flatten, unflatten
from stagepipe.payload.types import Embed, HiddenStates, Ids
from stagepipe.protocol.manifest import Manifest
from tests.support.stages import Marked

ONE = torch.ones(1)


def test_it_flattens_to_dotted_keys_and_back():
    payload = OmniPayload(hidden_states=HiddenStates(layers={-1: ONE, 3: ONE}), cache={"layer.0": (ONE, None)})
    flat = flatten(payload)
    assert flat.keys() >= {"hidden_states.layers.-1", "hidden_states.layers.3", "cache.layer.0"}
    assert "latent" not in flat
    assert unflatten(flat, OmniPayload) == payload


@pytest.mark.parametrize(
    ("flat", "message"),
    [
        ({"embed.promt": ONE}, r"embed\.promt: unknown key.*did you mean 'prompt'"),
        ({"latent": "text"}, "latent: expected .*Tensor.*got str"),
        ({"latent.x": ONE}, r"latent\.x: unknown key"),
        ({"ids.prompt": [1, 2.5]}, r"ids\.prompt: expected"),
        ({"meta.chunk_index": True}, r"meta\.chunk_index: expected int, got bool"),
        ({"hidden_states.layers.first": ONE}, r"hidden_states\.layers\.first: expected an integer key"),
        ({"mark": ONE}, "mark: unknown key"),
    ],
)
def test_an_unknown_key_or_wrong_type_is_named(flat, message):
    with pytest.raises(PayloadError, match=message):
        unflatten(flat, OmniPayload)


@pytest.mark.parametrize(
    ("payload", "key"),
    [
        (OmniPayload(embed=Embed(prompt=ONE.numpy())), "embed.prompt"),
        (OmniPayload(embed={"prompt": ONE}), "embed"),
        (OmniPayload(cache={"x": {"nested": 1}}), "cache.x"),
        (OmniPayload(ids=Ids(prompt=[2**70])), "ids.prompt"),
        (OmniPayload(latent=ONE.to_sparse()), "latent"),
    ],
)
def test_what_cannot_travel_is_refused_when_sent(payload, key):
    with pytest.raises(PayloadError, match=f"^{key}: "):
        flatten(payload)


def test_a_subclass_adds_typed_fields():
    assert unflatten(flatten(Marked(mark=ONE)), Marked).mark is ONE
    with pytest.raises(PayloadError, match="mark: expected"):
        unflatten({"mark": 1}, Marked)


@pytest.mark.parametrize(
    "change", [{"offset": 512}, {"offset": 1}, {"nbytes": 8}, {"dtype": "load"}, {"shape": (2**40,)}]
)
def test_a_manifest_that_lies_is_refused(change):
    manifest, _ = packing.lay_out({"latent": ONE})
    wrong = Manifest({"latent": replace(manifest.entries["latent"], **change)}, manifest.nbytes)
    with pytest.raises(PayloadError, match="latent"):
        packing.views(wrong, torch.zeros(16, dtype=torch.uint8))


def test_a_tensor_large_enough_for_two_threads_is_copied_whole():
    tensor = torch.randint(1, 256, [33 * 2**20 + 1], dtype=torch.uint8)
    manifest, pieces = packing.lay_out({"first": torch.ones(3), "large": tensor})
    packing.copy_pieces(pieces, buffer := torch.zeros(manifest.nbytes, dtype=torch.uint8))
    assert torch.equal(packing.views(manifest, buffer)["large"], tensor)
