"""The methods for pretrained ViTs, against slow implementations of their papers' formulas."""

from functools import cache
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import load_digit_subset, load_tiny_digits, make_config, make_tiny_config, make_trainer, run_training
from tiny_transformer import make_weights_settings

from cilx.engine.factory import build_method
from cilx.errors import UserError
from cilx.nn.network import Batch
from cilx.results.metrics import compute_accuracy_matrix
from cilx.testing import ContractChecker, MemoryWriter
from cilx_registry.methods.frozen.ranpac import compute_validation_errors
from cilx_registry.methods.pretrained.coda_prompt import draw_orthonormal_rows
from cilx_registry.methods.pretrained.ease import complete_prototypes
from cilx_registry.methods.pretrained.l2p import select_by_vote

TRAINED_METHODS = ["l2p", "dualprompt", "coda-prompt", "ease", "ranpac"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return make_weights_settings(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def train(settings):
    """From a learner to its trained model, and its state after each task."""

    @cache
    def train_once(learner):
        writer = MemoryWriter()
        return run_training(make_tiny_config(learner, settings), writer=writer).model.eval(), writer.finished

    return train_once


@pytest.fixture(scope="module")
def measure_accuracies(settings):
    @cache
    def measure(method, epochs):
        changes = {"protocol.base": 2, "protocol.steps": 2, "recipe.base.epochs": epochs, "recipe.later.epochs": epochs}
        changes |= {"recipe.base.batch_size": 16, "recipe.later.batch_size": 16}
        changes |= {"method.expansion": 512} if method == "ranpac" else {}
        trainer = run_training(make_config(method, settings | changes, recipe=None), load_digit_subset(6, train=48))
        return compute_accuracy_matrix(trainer.record)

    return measure


def compute_tokens_slowly(net, image, prompts=None, prefixes=None, adapters=None):
    """One image, one attention head at a time."""
    tokens = torch.cat([net.cls_token[0], net.patch_embed(image[None])[0]]) + net.pos_embed[0]
    if prompts is not None:
        tokens = torch.cat([tokens[:1], prompts + net.pos_embed[0, 0], tokens[1:]])
    for index, block in enumerate(net.blocks):
        queries, keys, values = block.attn.qkv(block.norm1(tokens)).chunk(3, dim=1)
        if index in (prefixes or {}):
            keys, values = torch.cat([prefixes[index][0], keys]), torch.cat([prefixes[index][1], values])
        heads = zip(*(rows.chunk(block.attn.num_heads, dim=1) for rows in (queries, keys, values)), strict=True)
        outputs = [(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads]
        hidden = tokens + block.attn.proj(torch.cat(outputs, dim=1))
        tokens = hidden + block.mlp(block.norm2(hidden))
        if adapters:
            tokens = tokens + 0.1 * adapters[index].up(F.relu(adapters[index].down(hidden)))
    return net.norm(tokens)


def compute_cosine(first, second):
    return F.cosine_similarity(first, second, dim=-1)


def embed_l2p_slowly(model, image, query):
    selected = compute_cosine(query, model.keys).topk(5).indices
    return compute_tokens_slowly(model.backbone.net, image, model.prompts[selected].flatten(0, 1))[1:26].mean(0)


def embed_dualprompt_slowly(model, image, query):
    expert = model.experts[max(range(3), key=lambda task: compute_cosine(query, model.keys[task]))]
    return compute_tokens_slowly(model.backbone.net, image, prefixes=dict(enumerate([*model.general, *expert])))[0]


def embed_coda_prompt_slowly(model, image, query):
    prefixes = {}
    for block in range(5):
        components = zip(model.attention()[block], model.keys()[block], model.prompts()[block], strict=True)
        prompt = sum(compute_cosine(query * attention, key) * rows for attention, key, rows in components)
        prefixes[block] = prompt.view(8, -1).chunk(2)
    return compute_tokens_slowly(model.backbone.net, image, prefixes=prefixes)[0]


def embed_ease_slowly(model, image, query):
    return torch.cat([compute_tokens_slowly(model.backbone.net, image, adapters=a.blocks)[0] for a in model.adapters])


def embed_ranpac_slowly(model, image, query):
    return compute_tokens_slowly(model.backbone.net, image, adapters=model.adapters.blocks)[0]


@pytest.mark.parametrize(
    ("method", "embed_slowly"),
    [
        ("l2p", embed_l2p_slowly),
        ("dualprompt", embed_dualprompt_slowly),
        ("coda-prompt", embed_coda_prompt_slowly),
        ("ease", embed_ease_slowly),
        ("ranpac", embed_ranpac_slowly),
    ],
)
def test_a_batchs_features_equal_those_of_each_image_alone_by_the_papers_formulas(method, embed_slowly, train):
    model, _ = train(method)
    images = make_trainer(make_tiny_config("finetune"), load_tiny_digits())._stream.test[::6].map(lambda batch: batch)
    expected = [embed_slowly(model, image, compute_tokens_slowly(model.backbone.net, image)[0]) for image in images]
    torch.testing.assert_close(model.embed(images), torch.stack(expected), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_ends_above_finetune_on_pretrained_weights(method, measure_accuracies):
    # L2P pools its new prompt tokens, not the pretrained class token, so it needs the 200 steps a task of `slim`.
    epochs = 34 if method == "l2p" else 6
    matrix = measure_accuracies(method, epochs)
    assert matrix[0][0] > 70  # Chance is 50.
    assert matrix[-1][-1] > 25  # Chance is 17, and a model that ignores the new task has 0.
    assert fmean(matrix[-1]) > fmean(measure_accuracies("finetune", epochs)[-1])


@pytest.mark.parametrize(
    ("method", "fixed_prefixes", "trained_key"),
    [
        ("l2p", (), "prompts"),
        ("dualprompt", ("experts.0", "keys.0"), "general"),
        ("coda-prompt", (), "prompts.new"),
        ("ease", ("adapters.0.",), "tuning_head.scale"),
        ("ranpac", ("adapters.", "projection"), "gram"),
    ],
)
def test_the_backbone_and_earlier_tasks_parameters_are_unchanged(method, fixed_prefixes, trained_key, train):
    model, (first, _, last) = train(method)
    assert model.backbone.find_unchanged_weights()
    assert all(any(key.startswith(prefix) for key in first) for prefix in fixed_prefixes)
    assert all(torch.equal(first[key], last[key]) for key in first if key.startswith(fixed_prefixes))
    assert not torch.equal(first[trained_key], last[trained_key])


@pytest.mark.parametrize("key_weight", [0, 0.1])
def test_l2p_trains_only_the_selected_prompts_and_keys(key_weight, settings):
    trainer = make_trainer(make_tiny_config("l2p", settings | {"method.key_weight": key_weight}), load_tiny_digits())
    model = trainer.model
    batch = Batch(model, torch.rand(1, 3, 8, 8), torch.tensor([0]))
    terms = model.loss(batch)
    sum(terms.values()).backward()
    cosines, indices = compute_cosine(batch.features, model.keys).topk(5)
    is_selected = torch.isin(torch.arange(10), indices)
    torch.testing.assert_close(terms["key"], -key_weight * cosines.sum())
    assert torch.equal(model.prompts.grad.flatten(1).any(1), is_selected)
    assert torch.equal(model.keys.grad.any(1), is_selected & (key_weight > 0))


def test_l2p_votes_for_the_most_frequent_prompts():
    assert select_by_vote(torch.tensor([[3, 1], [3, 0], [1, 3]]), 4).tolist() == [[3, 1]] * 3


def test_the_contract_detects_a_vote_over_the_test_batch(settings, train, monkeypatch):
    checker = ContractChecker(make_tiny_config("l2p", settings), load_tiny_digits())
    model, _ = train("l2p")
    checker._trainer = SimpleNamespace(model=model)
    assert checker._check_batch_independence() is None
    select_prompts = model._select_prompts
    monkeypatch.setattr(model, "_select_prompts", lambda queries: select_by_vote(select_prompts(queries), 10))
    assert "other images of its batch" in checker._check_batch_independence()


def test_l2p_trains_the_published_parameter_count_on_vit_b():
    settings = {"backbone.name": "vit_base_patch16_224", "backbone.model_args": '{"depth": 1}'}
    model = build_method(make_config("l2p", settings))
    model.head.grow(200)
    assert sum(p.numel() for name, p in model.named_parameters() if not name.startswith("backbone.")) == 199_880


def test_dualprompt_starts_an_expert_but_not_its_key_from_the_previous_one(settings):
    trainer = make_trainer(make_tiny_config("dualprompt", settings), load_tiny_digits())
    trainer.list_stages(1)
    assert torch.equal(*trainer.model.experts)
    assert not torch.equal(*trainer.model.keys)


@pytest.mark.parametrize(("earlier_count", "orthogonal_count"), [(0, 0), (5, 5), (20, 9)])
def test_coda_prompts_new_components_are_orthonormal_to_earlier_ones(earlier_count, orthogonal_count):
    earlier = torch.randn(2, earlier_count, 12)
    rows = draw_orthonormal_rows(earlier, 3)
    torch.testing.assert_close(rows @ rows.mT, torch.eye(3).expand(2, 3, 3))
    products = rows @ earlier[:, earlier_count - orthogonal_count :].mT
    torch.testing.assert_close(products, torch.zeros(2, 3, orthogonal_count))


def test_coda_prompt_keeps_earlier_components(train):
    _, (first, second, last) = train("coda-prompt")
    for name in ("keys", "attention", "prompts"):
        assert torch.equal(last[f"{name}.old"], torch.cat([first[f"{name}.new"], second[f"{name}.new"]], dim=1))


def test_ease_completes_prototypes_as_convex_combinations_of_measured_ones():
    prototypes, tasks = torch.randn(7, 3, 5), [0, 0, 0, 1, 1, 2, 2]
    expected = prototypes.clone()
    for label, task in enumerate(tasks):
        for later in range(task + 1, 3):
            sources = [other for other in range(7) if tasks[other] >= later]
            weights = compute_cosine(prototypes[label, task], prototypes[sources, task]).softmax(0)
            expected[label, later] = weights @ prototypes[sources, later]
    torch.testing.assert_close(complete_prototypes(prototypes, torch.tensor(tasks)), expected)


def test_ease_keeps_measured_prototypes_and_weights_other_subspaces_by_alpha(train):
    model, (first, _, last) = train("ease")
    assert torch.equal(last["prototypes"][:2, :1], first["prototypes"])
    features = torch.randn(3, 48)
    cosines = compute_cosine(features, model.prototypes)
    expected = [row[label // 2] + 0.1 / 2 * (row.sum() - row[label // 2]) for label, row in enumerate(cosines)]
    torch.testing.assert_close(model.classify(features.view(1, -1))[0], torch.stack(expected))


def test_ease_with_untrained_adapters_and_no_alpha_equals_simplecil(settings):
    settings = settings | {"recipe.base.epochs": 0, "recipe.later.epochs": 0}
    models = [run_training(make_tiny_config(name, settings)).model for name in ("ease/method.alpha=0", "simplecil")]
    images = torch.rand(4, 3, 8, 8)
    torch.testing.assert_close(*(model.eval().scores(images) for model in models))


@pytest.mark.parametrize("expansion", [64, 0])
def test_ranpac_with_a_fixed_ridge_equals_one_fit_to_all_tasks(settings, expansion):
    changes = {"recipe.base.epochs": 0, "method.tuning": "none", "method.ridge": 10}
    trainer = run_training(make_tiny_config(f"ranpac/method.expansion={expansion}", settings | changes))
    model, data = trainer.model, trainer._stream.train
    features = data.map(model.embed)
    hidden = (F.relu(features @ model.projection) if expansion else features).double()
    expected = torch.linalg.solve(
        hidden.T @ hidden + 10 * torch.eye(hidden.shape[1]), hidden.T @ F.one_hot(data.labels).double()
    )
    torch.testing.assert_close(model.weights, expected.float(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("width", [6, 40])
def test_ranpacs_ridge_search_equals_one_solve_per_ridge(width):
    hidden, targets, ridges = torch.rand(25, width).double(), torch.rand(25, 3).double(), [1e-3, 1, 1e3]
    gram, sums = hidden[:20].T @ hidden[:20], hidden[:20].T @ targets[:20]
    solutions = [torch.linalg.solve(gram + ridge * torch.eye(width).double(), sums) for ridge in ridges]
    expected = [F.mse_loss(hidden[20:] @ weights, targets[20:]) for weights in solutions]
    torch.testing.assert_close(compute_validation_errors(hidden, targets, 20, ridges), torch.stack(expected))


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        *((f"{method}/backbone.name=resnet18-slim", "requires a plain ViT") for method in TRAINED_METHODS),
        ("l2p/method.top_k=11", "exceeds pool_size"),
        ("dualprompt/method.expert_blocks=1,2", "distinct block indices from 0 to 4"),
        ("coda-prompt/method.blocks=5", "distinct block indices from 0 to 4"),
        ("coda-prompt/method.components=49", "exceeds the backbone's width"),
    ],
)
def test_impossible_settings_are_refused(learner, message):
    with pytest.raises(UserError, match=message):
        build_method(make_config(learner))
