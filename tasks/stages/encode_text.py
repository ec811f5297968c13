"""Choosing and describing a generator's frozen text encoder. `jobs.stored_text` runs it."""

from infra.storage.manifest import Manifest
from models.io.published import HubRef
from models.text import anchors
from models.text.kinds import TEXT_ENCODERS, describe_text_encoder
from tasks.artifacts.migrations.commit_keys import text_encoder_in_stored_keys
from tasks.artifacts.pinning.pretrained import check_safetensors, pin_transformers, read_licence
from tasks.jobs.stored_text import Encoder, begun_parts, identity_of
from tasks.reporting import warn


def choose_encoder(
    name: str | None, max_tokens: int, inherited: Encoder | None, root: str
) -> Encoder | None:
    """Return the encoder to train with. A parent's stays, since its weights read no other."""
    if inherited and "family" in inherited and not name:
        # A pipeline's own encoder may be told to read fewer tokens, which makes its states smaller.
        length = max_tokens
        return inherited | {"max_tokens": length, "shape": [length, inherited["shape"][1]]}
    if not name:
        return inherited
    wanted = pin_encoder(name, max_tokens)
    ref = HubRef.of(wanted)
    if inherited:
        parents = HubRef.of(inherited)
        if ref.revision != parents.revision and not ref.is_same_model(parents):
            warn(f"The parent's text encoder holds, which is {parents.name}.")
        return inherited
    # A folder's revision is its digest, so its keys have always been the same.
    if ref.is_folder or begun_parts(identity_of(wanted), root):
        return wanted
    del wanted["digest"]
    return wanted | text_encoder_in_stored_keys(ref, root).as_json()


def pin_encoder(name: str, max_tokens: int) -> Encoder:
    """Describe the encoder that `NAME` or `NAME#SUBFOLDER` means, and check that it can be used."""
    name, _, subfolder = name.removeprefix("hf:").partition("#")
    ref = pin_transformers(name, subfolder, TEXT_ENCODERS)
    check_safetensors(ref)
    ref.load_tokenizer()  # It may lack a padding token, or a package.
    usage = describe_text_encoder(ref.config, ref.read_json("1_Pooling/config.json"), max_tokens)
    return ref.as_json() | usage | {"licence": read_licence(ref.files())}


def describe_encoder(encoder: Encoder, states: Manifest) -> Encoder:
    """Add what the captions in `states` decide. An inherited encoder keeps mean and whitening."""
    if "family" in encoder:  # A pipeline's denoiser reads the states as they are.
        return encoder
    own = states.details["anchors"]
    defaults = {"mean": states.details["mean"], "whitened": own}
    known = anchors.union(encoder.get("anchors", own), own, encoder["shape"][1])
    return defaults | encoder | {"anchors": known}
