"""`patch` beside the tools that people train with, and what it leaves alone."""

import copy
import dataclasses
import gc
import inspect
import pickle
import types
import weakref

import pytest
from support.language_models import (
    WIDE,
    assert_same_step,
    batch_of,
    error_of,
    model_of,
    operations_of,
    pair,
    patch,
    torch,
    transformers,
    wide,
)
from support.manual import read

pytestmark = pytest.mark.usefixtures("cpu")


def uses_tiledsl(model, word=""):
    names = operations_of(lambda: model(**batch_of()))
    return any(name.startswith("tiledsl::") and word in name for name in names)


def test_the_report_groups_layers_and_gives_reasons():
    model = model_of(num_hidden_layers=2)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert f"```text\n{patch(model)}\n```" in read("docs/transformers.md")
    report = patch(model, leave="loss")
    assert report.left == {"": "`leave` names it", "model.layers.1.mlp": "up_proj has hooks"}


def test_bad_arguments_change_nothing():
    model = model_of()
    with pytest.raises(ValueError, match="'logits', which is not one of attention, rope"):
        patch(model, leave=["loss", "logits"])
    with pytest.raises(TypeError, match="not str"):
        patch("a/name")
    assert not uses_tiledsl(model)
    report = patch(torch.nn.Linear(2, 2))
    assert not report.replaced and "Linear has no module of these: Llama" in report.left[""]


def test_each_part_can_be_left_and_leaving_all_undoes_a_patch():
    patched, original = pair("mixtral")
    parts = "attention", "rope", "norms", "mlp", "residuals", "loss"
    for part in parts:
        assert patch(patched, leave=[part]).left
        assert_same_step(patched, original, batch_of("right"))
    assert not patch(patched, leave=parts).replaced
    assert not uses_tiledsl(patched) and type(patched) is type(original)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_what_is_saved_is_unchanged(family, tmp_path):
    model = model_of(family)
    parameters, signature = list(model.parameters()), inspect.signature(model.forward)
    model.save_pretrained(tmp_path / "before")
    keys = list(model.state_dict())
    patch(model)
    model.save_pretrained(tmp_path / "after")
    before, after = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert before == after and "model.safetensors" in after
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_a_model_that_shares_the_config_is_untouched():
    model = model_of("mixtral")
    other = type(model)(model.config)
    assert other.config is model.config
    settings = dict(vars(other.config))
    patch(model)
    assert vars(other.config) == settings and not uses_tiledsl(other)
    assert model.config is model.model.layers[0].self_attn.config


def test_a_new_model_of_a_patched_ones_config_is_right():
    patched, original = pair("mistral")
    other = type(original)(patched.config)
    other.load_state_dict(original.state_dict())
    for kind in "left", "packed":
        assert_same_step(other, original, batch_of(kind))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(clone):
    patched, original = pair("mixtral")
    copied = clone(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert uses_tiledsl(copied, "cross_entropy")
    assert_same_step(copied, original, batch_of())


def test_a_deleted_model_is_freed_at_once():
    patched, _ = pair()
    weight = weakref.ref(patched.lm_head.weight)
    gc.disable()
    try:
        del patched
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    models, calls = pair(use_cache=True), []
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    models[0].model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(*models, batch_of("packed"))
    assert len(calls) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(31)},
        {"shift_labels": torch.arange(20).view(2, 10), "ignore_index": 3},
        {"use_cache": True},  # With which `transformers` does not look for packed sequences
        {"is_causal": False},
        {"attention_mask": torch.ones(2, 1, 10, 10, dtype=torch.bool).triu(-2)},
        {"attention_mask": torch.ones(2, 10)},
        {"position_ids": torch.arange(5, 15)[None]},
        {"logits_to_keep": 4, "labels": torch.arange(8).view(2, 4)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_of_a_call(arguments):
    assert_same_step(*pair(), batch_of("packed") | arguments)


def test_positional_arguments_embeddings_and_tuples():
    batch, vectors = batch_of("right"), torch.randn(2, 10, 32)
    tokens, mask, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]

    def results(model):
        yield from model(tokens, mask, labels=labels).to_tuple()
        yield from model(tokens, labels=labels, return_dict=False)
        yield from model(inputs_embeds=vectors, labels=labels)[:2]
        yield model(tokens, labels=labels)[1]

    for ours, theirs in zip(*map(results, pair()), strict=True):
        assert error_of(ours.detach(), theirs.detach()) < 2e-5


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_can_be_read_and_trained_through(family):
    def loss_of(output):
        assert output.logits is output["logits"] is output.get("logits")
        return output.loss + output.logits.square().mean()

    assert_same_step(*pair(family), batch_of(), loss_of=loss_of)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_output_can_be_walked_and_rebuilt(family):
    ours, theirs = (model(**batch_of()) for model in pair(family))
    leaves, tree = torch.utils._pytree.tree_flatten(ours)
    rebuilt = [torch.utils._pytree.tree_unflatten(leaves, tree), type(ours)(dict(ours.items()))]
    for field in dataclasses.fields(ours):  # As FSDP does
        getattr(ours, field.name)
    assert dict(ours.items())["logits"].value is None
    for each in *rebuilt, dataclasses.replace(ours), copy.copy(ours):
        assert list(each) == list(theirs)
        assert error_of(each.logits.detach(), theirs.logits.detach()) < 2e-5
    ours.logits = other = torch.zeros(1)
    assert ours.logits is ours["logits"] is other


def test_logits_are_not_computed_from_later_weights():
    patched, original = pair()
    early, late = (patched(**batch_of()) for _ in range(2))
    early.loss.backward()
    logits = early.logits
    torch.optim.AdamW(patched.parameters(), fused=True).step()
    assert early.logits is logits
    assert error_of(logits.detach(), original(**batch_of()).logits.detach()) < 2e-5
    with pytest.raises(RuntimeError, match="lm_head has changed since the forward pass"):
        late.logits.argmax()


@pytest.mark.parametrize("kind", ["right", "packed"])
def test_hidden_states_and_attentions(kind):
    batch = batch_of(kind) | {"output_hidden_states": True, "output_attentions": True}
    models = pair("mistral", attn_implementation="eager")
    ours, theirs = (model(**batch) for model in models)
    assert list(ours) == list(theirs)
    for name in "hidden_states", "attentions":
        assert error_of(*(torch.stack(each[name]).detach() for each in (ours, theirs))) < 2e-5
    assert uses_tiledsl(models[0], "attention")


def test_a_hook_on_eager_attention_gets_the_weights():
    seen = []
    for model in pair(attn_implementation="eager"):
        model.model.layers[0].self_attn.register_forward_hook(lambda _, x, y: seen.append(y[1]))
        model(**batch_of())
    assert error_of(*(weights.detach() for weights in seen)) < 2e-5


@pytest.mark.parametrize("family", ["llama", *wide("gemma3_text")])
def test_no_fusion_skips_a_hook(family):
    models = pair(family, num_hidden_layers=1, layer_types=["full_attention"])
    layer = "model.layers.0"
    names = ["lm_head", f"{layer}.mlp"]
    names += [f"{layer}.mlp.{name}" for name in ("gate_proj", "down_proj", "act_fn")]
    names += [name for name, _ in models[1].named_modules() if layer in name and "norm" in name]
    for name in names:
        hooks = [
            model.get_submodule(name).register_forward_hook(lambda _, x, y: y.roll(1, 1))
            for model in models
        ]
        assert_same_step(*models, batch_of())
        for hook in hooks:
            hook.remove()


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(torch.Tensor):
    """Like a quantised weight, it does its own products."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args) / 2


def subclass_a_linear(model):
    model.model.layers[0].mlp.up_proj.__class__ = model.lm_head.__class__ = Doubled


def quantise_a_weight(model):
    linear = model.model.layers[0].mlp.down_proj
    linear.weight = torch.nn.Parameter(linear.weight.as_subclass(Halved), requires_grad=False)


def wrap_a_forward(model):
    norm = model.model.layers[0].post_attention_layernorm
    norm.forward = lambda x: 2 * type(norm).forward(norm, x)


def subclass_attention(model):
    class Scaled(type(model.model.layers[0].self_attn)):
        def forward(self, **arguments):
            return 2 * super().forward(**arguments)[0], None

    model.model.layers[0].self_attn.__class__ = Scaled


def change_the_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def change_the_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (subclass_a_linear, "up_proj is not a plain nn.Linear"),
        (quantise_a_weight, "down_proj has a weight of another dtype, class or device"),
        (wrap_a_forward, "its `forward` has been wrapped or replaced"),
        (subclass_attention, "its class is Scaled"),
        (change_the_loss, "a loss function of its own"),
        (change_the_activation, "its activation, Tanh,"),
    ],
)
def test_a_users_change_is_kept(change, reason, is_later):
    patched, original = pair() if is_later else (model_of(), model_of())
    change(patched)
    change(original)
    assert is_later or reason in str(patch(patched))
    assert_same_step(patched, original, batch_of("right"))


class Kernel:
    def forward(self, x):
        raise AssertionError("the hub's kernel ran")


def test_the_hubs_kernels_give_way(tmp_path):
    """`from_pretrained` turns them on, and a GPU gets them again at each change of mode."""
    if not transformers.utils.is_kernels_available():
        pytest.skip("needs Hugging Face's `kernels`")
    original = model_of()
    original.save_pretrained(tmp_path)
    model = type(original).from_pretrained(tmp_path, use_kernels=True)
    layer = model.model.layers[0]
    for module in layer.input_layernorm, layer.mlp.act_fn:  # As `kernelize` would
        module.forward = types.MethodType(Kernel.forward, module)
        module._kernel_repo = types.SimpleNamespace(layer_name="Kernel")
    assert patch(model).left == {}
    assert_same_step(model, original, batch_of())
    assert not layer.input_layernorm.kernel_condition(layer.input_layernorm)
    assert uses_tiledsl(model.train(), "gated")
    compiled = torch.compile(layer.mlp, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x := torch.randn(2, 10, 32)), layer.mlp(x))


def test_a_function_that_was_replaced_for_all_models_is_kept(monkeypatch):
    patched, original = model_of(), model_of()
    home = inspect.getmodule(patched)
    monkeypatch.setattr(home, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert "`apply_rotary_pos_emb` has been replaced" in str(patch(patched))
    assert_same_step(patched, original, batch_of())


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}, "gate_proj has a bias"),
        ("llama", {"head_dim": 264}, "deeper than 256"),
        ("llama", {"dtype": torch.float64}, "lm_head has a weight of another dtype"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("mixtral", {"hidden_act": "tanh"}, "its activation, Tanh,"),
        ("mixtral", {"hidden_act": "tanh", "experts_implementation": "eager"}, "Tanh"),
    ],
)
def test_an_option_that_is_not_served(family, options, reason):
    patched, original = pair(family, **options)
    assert reason in str(patch(patched))
    assert_same_step(patched, original, batch_of("right"))


def test_results_may_be_changed_in_place():
    """As a steering hook does, and a router's jitter."""
    models = pair("mixtral", router_jitter_noise=0.1), pair()
    for model in (each for both in models for each in both):
        for layer in model.model.layers[0], model.model.layers[0].self_attn.o_proj:
            layer.register_forward_hook(lambda _, x, y: y.mul_(2))
    for both in models:
        assert_same_step(*both, batch_of())


def test_scaled_rotary_frequencies():
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
    assert_same_step(*pair(rope_parameters=rope), batch_of())


def test_rotary_tables_whose_halves_differ():
    def skewed(module, inputs, tables):
        return tuple(x * torch.linspace(0.5, 2, x.shape[-1]).to(x) for x in tables)

    models = pair()
    for model in models:
        model.model.rotary_emb.register_forward_hook(skewed)
    assert_same_step(*models, batch_of())


def test_attention_drops_weights_only_in_training():
    patched, original = pair(attention_dropout=0.5)
    assert patched(**batch_of()).loss != patched(**batch_of()).loss
    assert_same_step(patched.eval(), original.eval(), batch_of())


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", *wide(["q_proj", "down_proj"])])
def test_lora(targets, is_later):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    patched, original = map(adapted, pair() if is_later else (model_of(), model_of()))
    assert is_later or "_proj is not a plain nn.Linear" in str(patch(patched))
    assert uses_tiledsl(patched, "cross_entropy")
    assert_same_step(patched, original, batch_of("right"))
    assert_same_step(
        patched.merge_and_unload().requires_grad_(),
        original.merge_and_unload().requires_grad_(),
        batch_of(),
    )


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3_moe", "packed"), pytest.param("llama", "right", marks=WIDE)]
)
def test_torch_compile(family, kind):
    patched, original = pair(
        family, num_hidden_layers=1, mlp_only_layers=[], output_router_logits=False
    )
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, original, batch_of(kind))
    logits = (model(**batch_of(kind)).logits.detach() for model in (compiled, original))
    assert error_of(*logits) < 2e-5


@pytest.mark.parametrize("bf16", [*wide(False), True])
def test_trainer_with_accumulation_and_evaluation(bf16, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from tiledsl.kernels.transformers._outputs import DeferredLogits

    monkeypatch.delattr(DeferredLogits, "compute")  # Neither wrapper may need the logits
    batch = batch_of("right")
    rows = [{name: x[i % 2] for name, x in batch.items()} | {"unused": 0} for i in range(4)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            bf16=bf16,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        return torch.tensor(loss), torch.tensor(trainer.predict(rows[:2]).predictions)

    for ours, theirs in zip(*map(train, pair())):
        assert error_of(ours, theirs) < (5e-2 if bf16 else 2e-5)


def test_logits_are_not_computed_from_a_changed_hidden_state():
    output = pair()[0](**batch_of(), output_hidden_states=True)
    output.hidden_states[-1].detach().mul_(2)
    with pytest.raises(RuntimeError, match="hidden state has been changed in place"):
        output.logits.argmax()


@torch.no_grad()
def test_settings_that_change_after_patching():
    models = pair("gemma3_text"), pair()
    for gemma, llama in zip(*models):
        gemma.config.use_bidirectional_attention = True
        llama.model.layers[0].self_attn.attention_dropout = 1.0
    for both in models:
        assert error_of(*(model(**batch_of()).logits for model in both)) < 2e-5
