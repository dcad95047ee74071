"""Puts together what the pools have said about the model."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stagepipe.config.plan import Plan
from stagepipe.errors import RequestError
from stagepipe.protocol.caching import CacheUse, uses_of
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.rules import PoolFacts

_ON_HUB = re.compile(r"(?P<repository>[^@#]+)@(?P<commit>[0-9a-f]{40})#(?P<patterns>[^#]+)#(?P<digest>[0-9a-f]+)")
"""An identity that `config.hub.identity_of` made."""


class ServedModel:
    """Holds the model's identity, its admission rules and its warm-up job.

    `weights` and `fingerprint` are stored. Changing how they are made would fail or recompute users' jobs.

    `weights` decides whether a job goes on, and depends only on the files' contents. `fingerprint` decides whether
    its checkpoint is used, and also depends on a hub model's commit.
    """

    def __init__(self, plan: Plan, facts: Mapping[str, PoolFacts]) -> None:
        config = plan.config
        self.facts = {pool.name: facts[pool.name] for pool in plan.pools}
        self.admission = plan.admission(facts)
        every_pool: dict[str, Any] = {pool.only_if: True for pool in facts.values() if pool.only_if}
        self.warm_up = self.admission.minimal_job.with_values(every_pool)
        # On a GPU only the default shape shows that a job fits, and builds the kernels' plans for it.
        usual = self.warm_up if self.admission.notices else self.admission.heaviest_default_job
        self._gpu_warm_up = usual.with_values(every_pool)
        self._identities = {identity for pool in facts.values() for identity in pool.weights}
        self._name = [config.model, config.revision]
        self.weights = self._digest_with(r"\g<repository>#\g<patterns>#\g<digest>")
        pools = [pool.settings for pool in plan.pools]
        settings = [[p.name, p.uses, p.options, p.dtype, p.threads, p.device == "cpu"] for p in pools]
        settings += [[p.name, p.parallel.guidance, p.parallel.ulysses] for p in pools if p.ranks > 1]
        self.fingerprint = _digest([self._digest_with(r"\g<repository>@\g<commit>"), config.numerics, settings])
        self._cache_rules = {name: pool.cache for name, pool in facts.items() if pool.cache and config.cache.max_bytes}
        self.main_pool = max(self.facts, key=lambda name: self.facts[name].time_share)
        """It does most of the work. What a job has done before it is cheap to do again."""
        self._step_s = config.timeouts.step_s
        shares = [pool.time_share for pool in self.facts.values()]
        starts = itertools.accumulate(shares, initial=0.0)
        self._spans = {
            name: (start / sum(shares), share / sum(shares))
            for name, start, share in zip(self.facts, starts, shares, strict=False)
        }

    def warm_up_on(self, device: str) -> ResolvedRequest:
        return self.warm_up if device == "cpu" else self._gpu_warm_up

    def is_from_main_pool_on(self, pool: str) -> bool:
        names = list(self.facts)
        return names.index(pool) >= names.index(self.main_pool)

    def has_weights(self, stored: str) -> bool:
        """Whether a job that was stored with this digest was accepted for the same weights."""
        return stored == self.weights or stored in self._digests_by_commit

    @cached_property
    def _digests_by_commit(self) -> set[str]:
        """Older jobs know a hub model by its commit, which may be any cached one that has the same files."""
        parts = [found for identity in self._identities if (found := _ON_HUB.fullmatch(identity))]
        if not parts:
            return set()
        from stagepipe.config import hub  # Slow to import, and a folder has no use for it.

        def is_same_in(commit: str, part: re.Match[str]) -> bool:
            there = hub.identity_of(part["repository"], commit, part["patterns"].split(","))
            return commit == part["commit"] or there.endswith(f"#{part['digest']}")

        choices = []
        for repository, current in {(part["repository"], part["commit"]) for part in parts}:
            own = [part for part in parts if part["repository"] == repository]
            commits = {current, *hub.cached_commits(repository)}
            choices.append([f"{repository}@{one}" for one in commits if all(is_same_in(one, part) for part in own)])
        others = self._identities - {part.string for part in parts}
        return {_digest(sorted({*others, *chosen})) for chosen in itertools.product(*choices)}

    def _digest_with(self, template: str) -> str:
        """Of all the identities, with each one from the hub cut down to `template`."""
        names = {found.expand(template) if (found := _ON_HUB.fullmatch(name)) else name for name in self._identities}
        return _digest(sorted(names) or self._name)

    def progress(self, pool: str, fraction: float) -> int:
        """Out of 100, which only a finished job reaches."""
        start, width = self._spans[pool]
        return min(int(100 * (start + width * fraction)), 99)

    def cache_uses(self, request: ResolvedRequest, tenant: str) -> dict[str, tuple[CacheUse, ...]]:
        """Tenants share no entries, since a hit would tell one what another has asked for."""
        return uses_of(self._cache_rules, f"{self.fingerprint} {tenant}", request)

    def content_filter_pool(self, request: ResolvedRequest) -> str | None:
        """The pool of a stage, such as a safety checker, that must see this job's frames before the client does."""
        is_decoded = False
        for name, pool in self.facts.items():
            for stage in pool.stages:
                is_decoded |= stage.role == "decoder"
                may_filter = is_decoded and stage.role != "decoder"
                is_filter = may_filter if stage.allows_previews is None else not stage.allows_previews
                if is_filter and (stage.only_if is None or request.value_of(stage.only_if)):
                    return name
        return None

    def refuse_unfiltered_trajectory(self, request: ResolvedRequest) -> None:
        if request.return_trajectory_decoded and (pool := self.content_filter_pool(request)):
            message = (
                f"return_trajectory_decoded: its frames would not pass through stage '{pool}'; leave the field out"
            )
            raise RequestError(message, param="return_trajectory_decoded", code="unsupported_parameter")

    def may_skip_first_pool(self, request: ResolvedRequest) -> bool:
        """Only there: what a later pool makes also depends on its input."""
        first = next(name for name in self.facts if name not in self.admission.skipped_pools(request))
        rules = self._cache_rules.get(first)
        if rules is None or request.enhance_prompt:
            return False
        return rules.is_whole_output and not (rules.unless and request.value_of(rules.unless))

    def step_limit_s(self, request: ResolvedRequest) -> float:
        """Attention is quadratic in a clip's size, so the limit is too, above the default size."""
        return self._step_s * max(1.0, request.volume / self.admission.default_job.volume) ** 2


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
