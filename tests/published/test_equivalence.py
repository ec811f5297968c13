"""Our codes, pixels and samples are those of the libraries, or for Janus's codes DeepSeek's."""

import numpy as np
import pytest
import torch
import transformers

from benchmarks.published import references, stand_ins
from models.examples import Example
from models.io.loading import ModelFiles, create_generator
from tasks import load_bundle
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model

IMAGES = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
PROMPTS = ["a red circle", "a photo of a green square, très grand", "blue"]


@pytest.fixture(scope="module")
def theirs(janus):
    model = transformers.JanusForConditionalGeneration.from_pretrained(janus).eval()
    return model, transformers.JanusProcessor.from_pretrained(janus)


def files(folder):
    return ModelFiles(locator(find_model(f"hf:{folder}").files))


def test_janus_encodes_and_decodes_alike(janus, theirs):
    vae = files(janus).load_autoencoder("cpu")
    wanted = references.janus_codes(*theirs, IMAGES)
    codes = vae.encode(torch.from_numpy(IMAGES))
    assert torch.equal(codes.flatten(1), wanted) and len(wanted.unique()) > 4
    difference = vae.decode(codes).numpy().astype(int) - references.janus_pixels(*theirs, wanted)
    # The two scale in another order, so a value at a whole level can fall on either side of it.
    assert np.abs(difference).max() <= 1 and np.mean(difference != 0) < 0.001


def test_the_length_of_a_codebooks_rows_has_no_say_in_the_codes(janus):
    vae = files(janus).load_autoencoder("cpu")
    pixels = torch.from_numpy(IMAGES)
    codes = vae.encode(pixels)
    vae.model.quantize.embedding.weight *= 2.0 ** torch.arange(-32, 32)[:, None].div(8).floor()
    assert torch.equal(vae.encode(pixels), codes)


@pytest.mark.parametrize("guidance", [1.5, 5])
def test_janus_draws_the_same_greedy_samples_with_guidance(janus, theirs, guidance):
    codes = torch.cat([references.janus_draws(*theirs, [each], guidance) for each in PROMPTS])
    assert len(codes.unique(dim=0)) == len(PROMPTS)
    wanted = files(janus).load_autoencoder("cpu").decode
    drawn = load_bundle(f"hf:{janus}", "cpu").generate(PROMPTS, temperature=0, guidance=guidance)
    for image, own in zip(drawn, codes, strict=True):
        assert np.array_equal(image, wanted(own.view(1, 4, 4))[0])


def test_prompts_get_the_processors_template_and_cannot_add_marks(janus, theirs):
    tokenizer = files(janus).load_tokenizer()
    for prompt, text in zip(PROMPTS, tokenizer.encode(PROMPTS), strict=True):
        ids = text.ids
        assert ids == references.janus_inputs(theirs[1], [prompt])["input_ids"][0].tolist()
    marked, long = tokenizer.encode(["a <begin_of_image> b", "red " * 999])
    assert marked.ids.count(ids[-1]) == 1
    assert (len(long), long.ids[-4:]) == (256, ids[-4:])


def test_the_training_loss_is_the_libraries_however_a_batch_is_padded(janus, theirs):
    stored = files(janus)
    model = stored.weights().load_into(create_generator(stored.spec), "cpu")
    codes = np.random.default_rng(0).integers(64, size=(3, 4, 4))
    texts = stored.load_tokenizer().encode(PROMPTS)
    examples = [Example("text_to_image", *each) for each in zip(texts, codes, strict=True)]
    whole = theirs[0]
    wanted = []
    for text, own in zip(texts, torch.from_numpy(codes).flatten(1), strict=True):
        parts = (
            whole.get_input_embeddings()(torch.tensor(text.ids)),
            whole.prepare_embeddings_for_image_generation(own),
        )
        hidden = whole.model.language_model(inputs_embeds=torch.cat(parts)[None]).last_hidden_state
        logits = whole.model.generation_head(hidden[0, len(text) - 1 : -1])
        wanted.append(torch.nn.functional.cross_entropy(logits, own))
    for length in (None, 60):
        torch.testing.assert_close(
            model(*model.inputs(examples, length))["loss"], torch.stack(wanted)
        )


@pytest.mark.parametrize(
    ("options", "subfolder", "black"),
    [
        ({"norm_type": "spatial", "vq_embed_dim": 4}, "movq", -1),
        ({"lookup_from_codebook": True, "mid_block_add_attention": False}, "vqvae", 0),
    ],
)
def test_a_vq_model_encodes_and_decodes_alike(tmp_path, options, subfolder, black):
    (model := stand_ins.random_vq_model(**options)).save_pretrained(tmp_path / subfolder)
    wanted, pixels = references.vq_round_trip(model, IMAGES, black)
    for name in (tmp_path, f"{tmp_path}#{subfolder}"):
        vae = files(name).load_autoencoder("cpu")
        codes = vae.encode(torch.from_numpy(IMAGES))
        assert torch.equal(codes, wanted) and len(wanted.unique()) > 4
        difference = vae.decode(codes).numpy().astype(int) - pixels
        assert np.abs(difference).max() <= 1 and np.mean(difference != 0) < 0.001
