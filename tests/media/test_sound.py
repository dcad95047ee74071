import io
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import torch

from stagepipe import PayloadError
from stagepipe.protocol.files import FileLayout
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.stages.base import Job
from stagepipe.worker.io.output_file import OutputFile
from tests.support.clips import decode_mp4
from tests.support.sounds import decode_sound

FPS, FLASH = 24, 10
FRAMES = torch.zeros(25, 32, 32, 3, dtype=torch.uint8).index_fill(0, torch.tensor(FLASH), 255)


def tone(rate, seconds=1.0, channels=2):
    times = torch.arange(round(rate * seconds)) / rate
    return torch.stack([0.5 * torch.sin(2 * torch.pi * hertz * times) for hertz in (440, 660)[:channels]])


def beep_at_the_flash(rate, seconds):
    sound = tone(rate, seconds)
    sound[:, : FLASH * rate // FPS] = 0
    return sound


def write(folder, chunks, modality="video", output_format="mp4"):
    """The file, its facts, and its live copy at each point that was reported."""
    shape = {"width": 32, "height": 32, "num_frames": len(FRAMES), "fps": FPS, "num_inference_steps": 1}
    request = ResolvedRequest(prompt="", seed=0, modality=modality, output_format=output_format, **shape)
    ends = []
    with ThreadPoolExecutor(1) as thread:
        file = OutputFile(FileLayout(folder, folder), 0, Job("job", request), thread, ends.append)
        for chunk in chunks:
            file.put(chunk)
        facts = file.finish()
    data = (folder / "0.output").read_bytes()
    assert facts.nbytes == len(data)
    return data, facts, [(folder / "0.stream").read_bytes()[:end] for end in ends]


def sounding(audio, rate):
    return {"media.audio": audio, "media.sample_rate": rate}


def clip_in_chunks(audio, rate, sound_in):
    chunks = [{"media.frames": frames} for frames in FRAMES.chunk(5)]
    for index, piece in zip(sound_in, audio.chunk(len(sound_in), dim=1), strict=True):
        chunks[index] |= sounding(piece, rate)
    return chunks


def seconds_from_flash_to_beep(data):
    with av.open(io.BytesIO(data)) as container:
        flash = next(frame.time for frame in container.decode(video=0) if frame.to_ndarray(format="gray").mean() > 128)
    with av.open(io.BytesIO(data)) as container:
        frame = next(frame for frame in container.decode(audio=0) if abs(frame.to_ndarray()).max() > 0.2)
        return frame.time + np.argmax(abs(frame.to_ndarray()[0]) > 0.2) / frame.sample_rate - flash


@pytest.mark.parametrize(("rate", "seconds"), [(24000, 25 / 24), (48000, 0.7), (44100, 2), (16000, 1)])
def test_a_clips_sound_is_aac_in_sync_and_as_long_as_its_frames(tmp_path, rate, seconds):
    data, facts, live = write(tmp_path, clip_in_chunks(beep_at_the_flash(rate, seconds), rate, [0]))
    with av.open(io.BytesIO(data)) as container:
        video, audio = container.streams
        assert (audio.codec_context.name, audio.rate, audio.channels) == ("aac", rate, 2)
        assert video.duration * video.time_base == pytest.approx(len(FRAMES) / FPS)
        assert float(audio.duration * audio.time_base) == pytest.approx(len(FRAMES) / FPS, abs=0.002)
        assert video.codec_context.colorspace == 1
    assert (facts.sample_rate, facts.channels) == (rate, 2)
    assert data.index(b"moov") < data.index(b"mdat")
    assert abs(seconds_from_flash_to_beep(data)) < 0.002
    assert abs(seconds_from_flash_to_beep(live[-1])) < 0.002


def test_the_file_does_not_depend_on_when_the_sound_came_and_the_live_copy_always_plays(tmp_path):
    silent, _ = decode_mp4(write(tmp_path, [{"media.frames": FRAMES}])[0])
    files = set()
    for sound_in in ([0], [4], [0, 1, 2, 3, 4], [0, 4], [1, 3]):
        data, _, live = write(tmp_path, clip_in_chunks(tone(24000), 24000, sound_in))
        files.add(data)
        assert len(live) > 2
        for so_far in live:
            frames, _ = decode_mp4(so_far)
            np.testing.assert_equal(frames, silent[: len(frames)])
        assert len(frames) == len(FRAMES)
        with av.open(io.BytesIO(live[-1])) as container:
            assert len(container.streams.audio) == (0 in sound_in)
    assert len(files) == 1
    np.testing.assert_equal(decode_mp4(data)[0], silent)


def test_npy_holds_a_clips_sound_as_a_second_array(tmp_path):
    file = io.BytesIO(write(tmp_path, clip_in_chunks(tone(24000), 24000, [1, 2]), output_format="npy")[0])
    np.testing.assert_equal(np.load(file), FRAMES.numpy())
    np.testing.assert_equal(np.load(file), tone(24000).numpy())


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("output_format", "rate", "error"),
    [
        ("npy", 44100, 0),
        ("wav", 44100, 2**-15),
        ("flac", 44100, 2**-15),
        ("pcm", 44100, 2**-15),
        ("mp3", 44100, 0.02),
        ("opus", 48000, 0.02),
    ],
)
def test_each_format_gives_the_sound_back_in_the_same_bytes_every_time(tmp_path, output_format, rate, error, channels):
    audio = tone(44100, channels=channels)
    data, facts, _ = write(tmp_path, [sounding(audio, 44100)], "audio", output_format)
    assert (facts.sample_rate, facts.channels) == (rate, channels)
    decoded, expected = decode_sound(data, output_format, channels), tone(rate, channels=channels).numpy()
    assert decoded.shape == expected.shape
    assert abs(decoded - expected).mean() <= error
    assert write(tmp_path, [sounding(part, 44100) for part in audio.chunk(7, 1)], "audio", output_format)[0] == data


def test_an_action_is_reported_as_plain_data(tmp_path):
    action = torch.tensor([[0.5, -1], [2, 3]], dtype=torch.bfloat16)
    _, facts, _ = write(tmp_path, [{"action": action}, {"media.frames": FRAMES}])
    assert (facts.action.data, facts.action.shape, facts.action.dtype) == ([[0.5, -1], [2, 3]], (2, 2), "bfloat16")


@pytest.mark.parametrize(
    ("chunks", "problem"),
    [
        ([sounding(tone(8000).T, 8000)], r"media.audio: expected float32 of shape .* got .*\(8000, 2\)"),
        ([sounding(tone(8000).double(), 8000)], "got torch.float64"),
        ([sounding(tone(8000), None)], "media.sample_rate: expected 1000 to 384000 Hz, got None"),
        ([sounding(tone(8000), 8000), sounding(tone(8000), 16000)], "at 16000 Hz follows one of 2 at 8000 Hz"),
        ([{"media.frames": FRAMES}], "the last stage made no media.audio"),
        ([{"action": torch.zeros(2**15 + 1)}], "action: expected an array of 1 to 32768"),
    ],
)
def test_a_stages_mistake_is_named(tmp_path, chunks, problem):
    with pytest.raises(PayloadError, match=problem):
        write(tmp_path, chunks, "audio", "wav")
