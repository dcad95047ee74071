"""The zoo's sound pipelines."""

import diffusers

from tests.support.checkpoints import WIDTH
from tests.support.zoo.parts import HEADS, Entry, t5


def _stable_audio_open():
    return diffusers.StableAudioPipeline(
        **t5(length=64),
        # The real checkpoint's CosineDPMSolverMultistepScheduler needs torchsde.
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction", sigma_data=1.0),
        projection_model=diffusers.StableAudioProjectionModel(WIDTH, WIDTH, min_value=0, max_value=2),
        vae=diffusers.AutoencoderOobleck(
            encoder_hidden_size=8,
            downsampling_ratios=[4, 8, 8],
            channel_multiples=[1, 2, 2],
            decoder_channels=8,
            decoder_input_channels=4,
            sampling_rate=16000,
        ),
        transformer=diffusers.StableAudioDiTModel(
            **HEADS,
            num_key_value_attention_heads=1,
            sample_size=64,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            time_proj_dim=WIDTH,
            cross_attention_dim=WIDTH,
            cross_attention_input_dim=WIDTH,
            global_states_input_dim=2 * WIDTH,
        ),
    )


_FIELDS = {"audio_length": 0.5, "num_inference_steps": 4, "guidance_scale": 4.0, "negative_prompt": "hiss"}

ENTRIES = {"stable_audio_open": Entry(_stable_audio_open, "StableAudioPipeline", _FIELDS)}
