import copy
import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from benchmarks.cafe import peak_bytes
from benchmarks.plain_cafe import PlainCafe
from deo_ray.classes import MAX_PROMPTED_CLASSES
from deo_ray.errors import InputError, LimitError
from deo_ray.models.cafe import text as text_module
from deo_ray.models.cafe.config import SMALL, CafeConfig
from deo_ray.models.cafe.layout import translate
from deo_ray.models.cafe.model import CafeDino
from deo_ray.models.cafe.published import from_published, recognise, start_training
from tests.reference import seeded

BOUND = 1e-4
CLASSES = ["road", "building", "low vegetation", "tree", "car"]
TINY = replace(SMALL, image_depth=3, text_depth=1, aggregation_layers=1)
WINDOW = seeded.image("window", 1, 3, 224, 224)
CHIPS = seeded.image("chips", 2, 3, 98, 98)
VECTORS = seeded.vectors("cafe_small")


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).detach().norm() / expected.detach().norm())


def under(state, prefix):
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def rebuilt(config, state):
    with torch.device("meta"):
        model = CafeDino(config)
    model.load_state_dict(state, assign=True)
    return model.eval()


def variant(model, **settings):
    return rebuilt(replace(model.config, **settings), model.state_dict())


@pytest.fixture(scope="module")
def checkpoint():
    return seeded.state_dict("cafe_small")


@pytest.fixture(scope="module")
def published(checkpoint):
    return from_published([checkpoint])


@pytest.fixture(scope="module")
def meta_files(checkpoint):
    """Meta's DINOv3.txt file without the backbone, Meta's backbone file, and AnyUp's file."""
    whole = under(checkpoint, "_orig_mod.backbone.")
    dinotxt = {key: value for key, value in whole.items() if not key.startswith("visual_model.backbone.")}
    return dinotxt, under(whole, "visual_model.backbone."), under(checkpoint, "_orig_mod.upsampler.")


@pytest.fixture(scope="module")
def tiny_once():
    torch.manual_seed(0)
    return CafeDino(TINY).eval()


@pytest.fixture
def tiny(tiny_once):
    return copy.deepcopy(tiny_once)


@torch.no_grad()
def check_encoders(model, vectors):
    prompts = [prompt for name in CLASSES for prompt in model.text.tokenise(name)]
    assert [prompt + [0] * (12 - len(prompt)) for prompt in prompts] == vectors["tokens"].tolist()
    text = model.encode_classes(CLASSES)
    assert error(text, vectors["text"]) < BOUND
    assert error(model.image(WINDOW)[:, ::8], vectors["patches"]) < BOUND
    assert error(variant(model, tokens="head").image(WINDOW)[:, ::8], vectors["head_patches"]) < BOUND
    assert error(model.cost_maps(WINDOW, text), vectors["cost"]) < BOUND


@torch.no_grad()
def check_outputs(model, vectors):
    volumes, mode = [], model.config.class_attention
    with model.aggregation.register_forward_hook(lambda module, inputs, volume: volumes.append(volume)):
        logits = model(WINDOW, vectors["text"])
    assert error(volumes[0].permute(0, 1, 4, 2, 3)[:, :, ::4], vectors[f"{mode}/aggregated"]) < BOUND
    assert error(logits[..., ::2, ::2], vectors[f"{mode}/logits"]) < BOUND


class TestReference:
    def test_encoders_match(self, published):
        assert published.config == CafeConfig(image_depth=2, text_depth=2, class_attention="heads")
        check_encoders(published, VECTORS)

    @pytest.mark.parametrize("mode", ["heads", "linear", "classes"])
    def test_outputs_match(self, published, mode):
        check_outputs(variant(published, class_attention=mode), VECTORS)

    @pytest.mark.slow
    def test_the_published_architecture_matches(self):
        model, vectors = from_published([seeded.state_dict("cafe_full")]), seeded.vectors("cafe_full")
        assert model.config == CafeConfig(class_attention="heads")
        check_encoders(model, vectors)
        check_outputs(model, vectors)

    @torch.no_grad()
    def test_the_plain_version_matches(self, published, checkpoint):
        logits = PlainCafe(published.image, checkpoint).eval()(WINDOW, VECTORS["text"])
        assert error(logits[..., ::2, ::2], VECTORS["heads/logits"]) < BOUND

    @pytest.mark.parametrize("reduce_first", [False, True])
    @torch.no_grad()
    def test_an_oblong_image_matches_the_plain_version(self, published, checkpoint, reduce_first):
        x, text = seeded.image("oblong", 1, 3, 112, 224), VECTORS["text"][:3]
        model = variant(published, class_attention="classes", reduce_first=reduce_first)
        plain = PlainCafe(published.image, checkpoint, "classes", reduce_first).eval()
        assert error(model(x, text), plain(x, text)) < BOUND

    def test_training_matches_the_plain_version(self, published, checkpoint):
        model = variant(published, class_attention="classes", dropout=0.0).train()
        model.reduction = copy.deepcopy(model.reduction)  # its running statistics are about to change
        plain = PlainCafe(variant(published).image, checkpoint, "classes").train()
        x, labels = seeded.image("train", 2, 3, 112, 112), seeded.noise("labels", 2, 3, 112, 112).argmax(1)
        texts = [VECTORS["text"][:3].clone().requires_grad_() for _ in range(2)]
        for network, text in zip((model, plain), texts, strict=True):
            F.cross_entropy(network(x, text), labels).backward()

        assert error(texts[0].grad, texts[1].grad) < BOUND
        assert error(model.reduction.first_norm.running_var, plain.reduce_d[1].running_var) < BOUND
        theirs = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
        ours = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        expected = {name: theirs.pop(name) for name in ours if name.startswith("image.")}
        expected |= translate(theirs, {name: grad for name, grad in ours.items() if name not in expected})
        for name, grad in ours.items():
            # Biases that a softmax or a batch norm cancels have gradients that are only rounding.
            assert (grad - expected[name]).norm() < BOUND * expected[name].norm() + 1e-6, name


class TestImport:
    def test_files_are_recognised_by_their_keys(self, checkpoint, meta_files):
        states = [checkpoint, *meta_files, {"head.weight": torch.zeros(1)}, {}]
        assert [recognise(state) for state in states] == ["cafe", "dinotxt", "dinov3", "anyup", None, None]

    @torch.no_grad()
    def test_metas_files_give_the_raw_cost_volume(self, checkpoint, published, meta_files):
        model = from_published(meta_files[1::-1])
        assert model.aggregation is model.upsampler is model.reduction is None
        assert from_published([under(checkpoint, "_orig_mod.backbone.")]).config == model.config
        cost = variant(published, tokens="head").cost_maps(WINDOW, VECTORS["text"])
        expected = F.interpolate(cost, (224, 224), mode="bilinear") * meta_files[0]["logit_scale"].exp()
        assert error(model(WINDOW, VECTORS["text"]), expected) < BOUND

    @pytest.mark.parametrize(
        ("files", "message"),
        [([], "DINOv3.txt file"), ([1, 2], "DINOv3.txt file"), ([0], "no image backbone"), ([0, 1, 1], "Two of")],
    )
    def test_a_missing_or_repeated_file_is_named(self, meta_files, files, message):
        with pytest.raises(InputError, match=message):
            from_published([meta_files[index] for index in files])

    @pytest.mark.parametrize(
        ("key", "value", "message"),
        [
            ("backbone.visual_model.backbone.blocks.1.attn.qkv.bias", None, "lacks"),
            ("backbone.visual_model.backbone.rope_embed.periods", None, "lacks"),
            ("backbone.text_model.backbone.blocks.0.attention.qkv.bias", torch.zeros(3840), "unexpected"),
            ("upsampler.cross_decode.cross_attn.attention.in_proj_bias", torch.zeros(383), "shape"),
        ],
    )
    def test_a_wrong_weight_is_named(self, checkpoint, key, value, message):
        state = {
            name: weight for name, weight in {**checkpoint, f"_orig_mod.{key}": value}.items() if weight is not None
        }
        with pytest.raises(InputError, match=message) as raised:
            from_published([state])
        assert key in str(raised.value)

    def test_training_starts_from_the_baselines_encoders_and_anyup(self, meta_files, published):
        model = start_training(CafeConfig(), from_published(meta_files))
        assert model.training
        assert model.config == CafeConfig(image_depth=2, text_depth=2)
        expected = published.state_dict()
        for key, value in model.state_dict().items():
            assert not value.is_meta
            assert key.startswith(("aggregation.", "reduction.")) or torch.equal(value, expected[key]), key

    @pytest.mark.parametrize(("mode", "kept"), [("heads", True), ("classes", False)])
    def test_only_a_matching_aggregation_is_kept(self, published, mode, kept):
        model = start_training(CafeConfig(class_attention=mode), published)
        assert torch.equal(model.aggregation.text_guidance.weight, published.aggregation.text_guidance.weight) == kept

    def test_gated_weights_are_not_downloaded(self):
        with pytest.raises(InputError, match="gated"):
            start_training(CafeConfig(), None)


class TestStorage:
    @torch.no_grad()
    def test_the_small_preset_is_restored_from_its_config_and_weights(self):
        model = start_training(replace(TINY, text_depth=6), None).eval()
        road, street, forest = model.text._ensemble(["road", "street", "forest"])
        assert F.cosine_similarity(road, street, 0) > F.cosine_similarity(road, forest, 0) + 0.1
        assert torch.pdist(model.encode_classes(["ป่า", "น้ำ", "лес", "森林"])).min() > 1e-3  # it has no Thai tokens

        config = CafeConfig(**json.loads(json.dumps(dataclasses.asdict(model.config))))
        state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        built = CafeDino(config).eval()
        built.encode_classes(CLASSES)  # fills the cache, which loading must empty
        built.load_state_dict(state)
        for restored in (built, rebuilt(config, state)):
            assert torch.equal(
                restored(CHIPS, restored.encode_classes(CLASSES)), model(CHIPS, model.encode_classes(CLASSES))
            )

    def test_an_imported_model_is_whole_and_shares_no_tensors(self, published):
        state = published.state_dict()
        assert {name for name, _ in published.named_buffers()} <= state.keys()
        assert len({value.untyped_storage().data_ptr() for value in state.values()}) == len(state)
        assert all(value.is_contiguous() for value in state.values())

    def test_rotary_periods_survive_a_cast_to_bfloat16(self, published):
        image = variant(published).image
        image.backbone.rope.periods = periods = image.backbone.rope.periods * 1.001
        assert torch.equal(image.bfloat16().state_dict()["backbone.rope.periods"], periods)


class TestClasses:
    @pytest.mark.parametrize(
        ("names", "message"),
        [
            ([], "No classes"),
            ("road", "one string"),
            (["road", " "], "Class 2 has a blank name"),
            ([["road", ""]], "blank"),
            ([[]], "blank"),
            (["road", " Road"], "twice"),
            (["caf\udce9"], "UTF-8"),
            (["very " * 300 + "long"], "too long"),
        ],
    )
    def test_bad_names_are_refused(self, published, tiny_once, names, message):
        for model in (published, tiny_once):
            with pytest.raises(InputError, match=message):
                model.encode_classes(names)

    def test_too_many_classes_are_refused(self, tiny_once):
        with pytest.raises(LimitError, match=str(MAX_PROMPTED_CLASSES)):
            tiny_once.encode_classes([f"class {number}" for number in range(MAX_PROMPTED_CLASSES + 1)])

    def test_accents_and_other_scripts_give_distinct_vectors(self, published):
        vectors = published.encode_classes(["forêt", "foret", "森林", "лес"])
        assert torch.pdist(vectors).min() > 1e-3

    def test_phrasings_are_averaged(self, published):
        both = published.encode_classes([["road", "car"]])[0]
        assert error(both, F.normalize(VECTORS["text"][[0, 4]].mean(0), dim=0)) < BOUND

    def test_the_cache_is_bounded_and_serves_many_threads(self, tiny, monkeypatch):
        monkeypatch.setattr(text_module, "CACHED_PHRASES", 3)
        expected = tiny.encode_classes(CLASSES)
        with ThreadPoolExecutor(4) as pool:
            assert all(torch.equal(vectors, expected) for vectors in pool.map(tiny.encode_classes, [CLASSES] * 4))
        assert len(tiny.text._cache) == 3

    def test_vectors_cached_while_mapping_serve_training(self, tiny):
        with torch.inference_mode():
            tiny.encode_classes(CLASSES)
        tiny.encode_classes(CLASSES).sum().backward()

    @torch.no_grad()
    def test_256_classes_take_far_less_than_2_gb(self):
        model = CafeDino(replace(TINY, window=196, aggregation_width=64)).eval()
        x, text = seeded.image("many", 1, 3, 196, 196), F.normalize(seeded.noise("many", 256, 384))
        assert peak_bytes(lambda: model(x, text)) < 0.5e9


class TestTraining:
    @pytest.mark.parametrize("train", ["vision", "text", "both", "neither"])
    def test_exactly_the_chosen_parts_get_gradients(self, tiny, train):
        tiny.train().freeze(train, train_upsampler=train == "both")
        tiny(CHIPS, tiny.encode_classes(CLASSES[:2])).square().mean().backward()
        trained = ["aggregation.", "reduction.", "text.projection."]
        trained += ["image.backbone.blocks.1.", "image.backbone.blocks.2."] * (train in ("vision", "both"))
        trained += ["text.tower."] * (train in ("text", "both")) + ["upsampler."] * (train == "both")
        for name, weight in tiny.named_parameters():
            assert weight.requires_grad == (weight.grad is not None) == name.startswith(tuple(trained)), name
        assert not tiny.image.backbone.blocks[0].training
        assert tiny.text.tower.training == (train in ("text", "both"))
        assert tiny.image(CHIPS).requires_grad == (train in ("vision", "both"))

    def test_the_vision_head_trains_when_its_tokens_are_read(self, published):
        model = variant(published, tokens="head").train()
        model.freeze("both", train_upsampler=False)
        model(WINDOW[..., :112, :112], model.encode_classes(CLASSES[:2])).square().mean().backward()
        assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())
        assert all(weight.requires_grad == name.startswith("head.") for name, weight in model.image.named_parameters())

    @pytest.mark.parametrize("mode", ["heads", "linear", "classes"])
    @pytest.mark.parametrize("cast", [False, True], ids=["autocast", "cast"])
    def test_bfloat16_trains_and_stays_close(self, tiny, mode, cast):
        model = variant(tiny, class_attention=mode)
        model.freeze("vision", train_upsampler=True)
        x, text = CHIPS[:1], model.encode_classes(CLASSES[:2]).detach()
        expected = model(x, text)
        if cast:
            model, x, text = model.bfloat16(), x.bfloat16(), text.bfloat16()
        with torch.autocast("cpu", torch.bfloat16, enabled=not cast):
            with torch.no_grad():
                assert error(model(x, text).float(), expected) < 0.05
            model.train()(x, text).float().square().mean().backward()
        assert model.upsampler.query_conv.weight.grad.isfinite().all()


class TestInference:
    @torch.no_grad()
    def test_a_window_is_unaffected_by_the_rest_of_its_batch(self, tiny_once):
        text = F.normalize(seeded.noise("classes", 30, 384))
        assert error(tiny_once(CHIPS, text)[1:], tiny_once(CHIPS[1:], text)) < BOUND

    @torch.no_grad()
    def test_low_precision_stays_close(self, published):
        model = variant(published)
        model.use_low_precision()
        assert 0 < error(model.image(WINDOW)[:, ::8], VECTORS["patches"]) < 0.1

    @pytest.mark.parametrize(
        ("image", "text", "message"),
        [
            ((1, 3, 100, 98), (2, 384), "multiple of 98"),
            ((1, 4, 98, 98), (2, 384), "RGB"),
            ((1, 3, 98, 98), (2, 1024), "encode_classes"),
            ((1, 3, 98, 98), (0, 384), "No classes"),
        ],
    )
    def test_wrong_shapes_are_refused(self, tiny_once, image, text, message):
        with pytest.raises(InputError, match=message):
            tiny_once(torch.zeros(image), torch.zeros(text))


@pytest.mark.parametrize(
    "setting",
    [
        {"class_attention": "full"},
        {"window": 200},
        {"aggregation_width": 60},
        {"image_depth": 0},
        {"image_encoder": "resnet50"},
        {"tokens": "head", "head_depth": 0},
        {"dropout": 1.0},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        CafeConfig(**setting)


def test_the_config_imports_no_torch():
    code = "import sys, deo_ray.models.cafe.config; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
