"""What a method and an add-on provide. They say what to optimise; only the engine loops, saves and logs."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from cilx.cache.keys import compute_code_digest
from cilx.cache.tensors import hash_tensors
from cilx.data.images import Images
from cilx.data.memory import Memory
from cilx.data.tasks import Task
from cilx.engine.feature_cache import map_cached
from cilx.engine.metric_logger import MetricLogger
from cilx.engine.stages import Compute, Fit, Scratch, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.backbone import Backbone
from cilx.nn.network import Batch, Network, Terms
from cilx.nn.objectives import BaseTerm, Objective
from cilx.specs import Component, DataInfo, MemorySpec, RecipeSpec, Settings

Exemplars = Literal["never", "optional", "required"]


class Addon(Component, MetricLogger, nn.Module):
    """Adds loss terms to a host method and changes nothing else."""

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.spec = spec

    @property
    def oracle(self) -> bool:
        """Whether `task.all_train_images` is needed. Such a run is an upper bound or an ablation, not a method."""
        return False

    @classmethod
    def defaults(cls, info: DataInfo, host: type["Method"]) -> Settings:
        return {}

    def check(self, host: "Method") -> None:
        """Raise `UserError` if this add-on cannot work with `host`."""

    def get_base_term(self) -> BaseTerm | None:
        return None

    def grow(self, host: "Method", task: Task) -> None:
        """As `Method.grow`, and after it."""

    def plan(self, host: "Method", task: Task) -> Iterator[Stage]:
        """Stages that run before the host's."""
        return iter(())

    def loss(self, batch: Batch) -> Terms:
        """Added to the host's main stage in each later task."""
        return {}


class Method(Component, MetricLogger, Network):
    """A class-incremental learner. All that outlives a stage is a parameter or a persistent buffer."""

    default_recipe: ClassVar[str] = "rad"
    exemplars: ClassVar[Exemplars] = "never"
    distils: ClassVar[bool] = False
    """Whether `teacher` holds the network as it was before each later task."""
    frozen: bool = False
    """Whether `embed` is fixed after the base task, so that each test image passes through it once."""
    oracle: ClassVar[bool] = False
    """As `Addon.oracle`."""
    recipe_settings: ClassVar[dict[str, Settings]] = {}
    """By a recipe's name, the method's settings under it, such as a shorter auxiliary stage under `slim`."""
    task: Task

    def __init__(self, spec: Any, backbone: Backbone, recipe: RecipeSpec, memory: MemorySpec) -> None:
        self.spec = spec
        self.recipe = recipe
        super().__init__(backbone, self.objective().build_head(backbone))
        self.memory = Memory(memory)
        self.addons = nn.ModuleDict()
        self.build()

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        """The method's own paper's settings, where they differ from `default_recipe`.

        No recipe replaces the later tasks' optimizer, lr, momentum, weight_decay or min_steps that are given here.
        """
        return {}

    @classmethod
    def trains_on_pretrained_weights(cls, spec: Any) -> bool:
        """If not, `recipe.base.epochs` defaults to 0 on a pretrained backbone."""
        return not cls.frozen

    def objective(self) -> Objective:
        """How the base task is trained, and which head the method has."""
        return Objective()

    def build(self) -> None:
        """Add the modules and buffers that the method needs from the start."""

    def check(self, layout: TaskLayout) -> None:
        """Raise `UserError`, naming the numbers, if the run cannot work."""

    def hash_external_inputs(self) -> Settings:
        """Digests of any files that the method reads itself. They join the run's identity."""
        return {}

    def grow(self, task: Task) -> None:
        """Change the structure for a new task. It is replayed before a checkpoint loads, so it reads no image."""
        if self.distils and task.index:
            self.teacher = self.snapshot()
        self.head.grow(task.new_class_count)

    def plan(self, task: Task) -> Iterator[Stage]:
        """Yield the task's stages. Each has run before the next is asked for; none is asked to run twice."""
        yield self.make_training_stage(task)
        yield from self.make_exemplar_stages(task)

    def loss(self, batch: Batch) -> Terms:
        """The loss of a later task's main stage."""
        raise NotImplementedError

    def describe_embedding(self) -> Settings | None:
        """For a `frozen` method that overrides `embed`: all that it depends on besides the backbone and the code.

        With it, features are cached across runs. `{}` says that `embed` is the backbone's own; None disables the cache.
        """
        return {}

    def embed_images(self, images: Images) -> Tensor:
        """`embed` of unaugmented `images`. A `frozen` method's features come from the cache that all runs share."""
        # An inherited description would miss whatever a subclass adds to `embed`.
        is_described = (
            "describe_embedding" in vars(type(self)) or getattr(self.embed, "__func__", None) is Network.embed
        )
        if not (self.frozen and is_described) or (settings := self.describe_embedding()) is None:
            return images.map(self.embed)
        backbone = self.backbone
        key = {
            "embedding": settings,
            "weights": hash_tensors(backbone.state_dict()),
            "backbone": [backbone.name, backbone.spec.model_dump(mode="json"), backbone.last_relu],
            "numerics": [images.device.type, str(backbone.autocast), images.image_size],
            "code": compute_code_digest(Method, type(backbone), *([type(self)] if settings else [])),
        }
        return map_cached(images, self.embed, key)

    def make_training_stage(
        self,
        task: Task,
        trainable: Sequence[nn.Module | nn.Parameter] | None = None,
        data: Images | None = None,
        **options: Any,
    ) -> Stage:
        """The main stage: a `Fit` of `loss` on new images and exemplars, or in task 0 the shared base model.

        Where `trainable` leaves a pretrained backbone frozen, task 0 is a `Fit` too, under the base schedule.
        """
        data = task.data if data is None else data
        trainable = [self.backbone, self.head] if trainable is None else trainable
        if task.index == 0 and self._uses_base_model(trainable):
            return Scratch("base", data, self.objective(), self, self.get_base_terms())
        options.setdefault("expand", self.objective().expand)
        data += self.memory.images(task)
        name, schedule = ("later", self.recipe.later) if task.index else ("base", self.recipe.base)
        schedule = schedule.model_copy(update={"epochs": schedule.count_epochs(len(data))})
        return Fit(name, data, schedule, self.loss, trainable, is_main=True, **options)

    def get_base_terms(self) -> tuple[BaseTerm, ...]:
        return tuple(term for addon in self.attached_addons if (term := addon.get_base_term()))

    def make_exemplar_stages(self, task: Task) -> Iterator[Stage]:
        """The stage that picks the task's exemplars, if the run keeps any."""
        if quota := self.memory.spec.get_quota(task.seen_class_count):
            yield Compute("exemplars", lambda: self.memory.add(task.data, quota, self.embed))

    def start_task(self, task: Task) -> None:
        """For the engine: grow the method and its add-ons, showing each only what it may see."""
        self.task = task.restrict_access(self.oracle)
        self.grow(self.task)
        for addon in self.attached_addons:
            addon.grow(self, task.restrict_access(addon.oracle))
        self.to(task.data.device)

    @property
    def attached_addons(self) -> list[Addon]:
        return [addon for addon in self.addons.values() if isinstance(addon, Addon)]

    def require_maps(self) -> None:
        if not self.backbone.has_maps:
            raise UserError(f"{self.name} works on the stages of a ResNet. Choose a ResNet as --backbone.")

    def _uses_base_model(self, trainable: Sequence[nn.Module | nn.Parameter]) -> bool:
        trained = {id(p) for part in trainable for p in (part.parameters() if isinstance(part, nn.Module) else [part])}
        backbone, head = ({id(p) for p in module.parameters()} for module in (self.backbone, self.head))
        if backbone <= trained:
            return True
        if self.backbone.is_pretrained(self.backbone.spec):
            return False
        if trained <= backbone | head:
            return True
        raise UserError(
            f"Method '{self.name}' trains its own parameters on a frozen backbone in task 0, but the backbone is not "
            "pretrained. Use pretrained weights, or call make_training_stage without `trainable` in task 0."
        )
