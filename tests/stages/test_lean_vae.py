"""The lean VAE against stock Diffusers' own, on the same weights."""

import copy

import diffusers
import pytest
import torch

from stagepipe.stages import lean_vae
from stagepipe.stages.lean_vae import layers, winograd
from tests.support.checkpoints import _randomise as randomise

NARROW = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}
PATCHED = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
KINDS = {
    "wan21": lambda: diffusers.AutoencoderKLWan(**NARROW),
    "wan22": lambda: diffusers.AutoencoderKLWan(**NARROW, **PATCHED, is_residual=True, decoder_base_dim=12),
    "qwen_image": lambda: diffusers.AutoencoderKLQwenImage(**NARROW),
}


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(params=KINDS)
def stock(request):
    with torch.inference_mode(False):
        randomise(vae := KINDS[request.param]().eval(), torch.Generator().manual_seed(0))
    return vae


def lean(stock):
    with torch.inference_mode(False):
        vae = copy.deepcopy(stock)
    lean_vae.install(vae)
    return vae


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("shape", [(1, 4, 1, 3, 2), (2, 4, 4, 2, 3), (1, 4, 2, 1, 1)])
def test_decoding_equals_stock_and_leaves_the_latents_alone(stock, shape):
    latents = noise(*shape)
    expected = stock.decode(latents).sample
    assert expected.std() > 0.1
    torch.testing.assert_close(lean(stock).decode(latents).sample, expected, atol=1e-4, rtol=0)
    assert torch.equal(latents, noise(*shape))


@pytest.mark.parametrize("shape", [(2, 4, 3, 3, 2), (1, 4, 2, 1, 5)])
def test_winograds_method_equals_stock_across_bands_and_partial_tiles(stock, shape, monkeypatch):
    for name, value in (("_FEWEST_TILES", 0), ("_FEWEST_CHANNELS", 0), ("_TILES_AT_ONCE", 8)):
        monkeypatch.setattr(winograd, name, value)
    latents, plain, calls = noise(*shape), winograd.convolve, []
    monkeypatch.setattr(winograd, "convolve", lambda *args: calls.append(1) or plain(*args))
    torch.testing.assert_close(lean(stock).decode(latents).sample, stock.decode(latents).sample, atol=1e-3, rtol=0)
    assert calls


@pytest.mark.parametrize("frames", [1, 9, 11])
def test_encoding_equals_stock(stock, frames):
    clip = noise(2, 3, frames, 16, 32)
    ours, expected = (vae.encode(clip).latent_dist.parameters for vae in (lean(stock), stock))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_repeated_frames_are_skipped_and_change_no_bit(stock, monkeypatch):
    first, blank, last = noise(3, 1, 3, 16, 16)
    frames, vae, pixels, convolve = [first, *[blank] * 79, last], lean(stock), [], layers.convolve
    monkeypatch.setattr(layers, "convolve", lambda frame, *rest: pixels.append(frame.numel()) or convolve(frame, *rest))
    skipping, work = vae.encode(torch.stack(frames, dim=2)).latent_dist.parameters, sum(pixels)
    assert torch.equal(skipping, lean_vae.encode(vae, [frame.clone() for frame in frames]))
    assert work < 0.8 * (sum(pixels) - work)


def test_tiles_equal_stock_and_do_not_depend_on_how_they_stream(stock):
    ratio, latents = stock.spatial_compression_ratio, noise(1, 4, 3, 5, 7)
    stock.enable_tiling(4 * ratio, 4 * ratio, 3 * ratio, 3 * ratio)
    whole = (vae := lean(stock)).decode(latents).sample
    torch.testing.assert_close(whole, stock.decode(latents).sample.clamp(-1, 1), atol=1e-4, rtol=0)
    chunks = list(lean_vae.decode_in_tiles(vae, latents, lean_vae.Tiles((4, 4), (3, 3)), span=2))
    assert [chunk.shape[2] for chunk in chunks] == [5, 4] and torch.equal(torch.cat(chunks, dim=2), whole)


def test_bfloat16_is_as_close_to_float32_as_stock_in_bfloat16_is(stock):
    latents = noise(1, 4, 2, 4, 4)
    exact = stock.decode(latents).sample
    ours, theirs = (vae.to(torch.bfloat16).decode(latents.bfloat16()).sample for vae in (lean(stock), stock))
    assert 10 * torch.log10((ours - exact).square().mean() / (theirs - exact).square().mean()) < 0.5


def test_the_weights_keep_their_values_and_are_read_without_a_copy(stock):
    vae = lean(stock)
    torch.testing.assert_close(vae.state_dict(), stock.state_dict(), atol=0, rtol=0)
    kernel = layers.kernel_of(layer := vae.decoder.conv_in)
    assert kernel.data_ptr() == layer.weight.data_ptr() and kernel.is_contiguous(memory_format=torch.channels_last)
