"""Curating a dataset, from its settings to a committed output.

Models look at an image's "view": a JPEG of the whole image at up to 512 pixels, which is sharded
beside the training pixels and so does not depend on the size that is trained at.
"""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from infra import storage
from infra.progress import Progress, no_progress
from infra.storage import integrity
from infra.storage.manifest import Manifest, digest, stage_key, store
from tasks.artifacts.keys import keyed
from tasks.artifacts.outputs import find_intact
from tasks.artifacts.parts import OutputFolder
from tasks.data.config import DataConfig
from tasks.data.dedup import duplicates
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.scratch import scratch_database
from tasks.data.shards import CURATED_KIND, REPORT, ShardSet
from tasks.stages.curate import captions, curation_models, decisions
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.output import KeptSamples
from tasks.stages.curate.report import html_report
from tasks.stages.curate.results import CurationModel, Results
from tasks.stages.curate.table import Table
from tasks.stages.curate.verdicts import StoredVerdicts

_VERSION = 1
_FIRST_RULES_FOR_COPIES = 1


@dataclasses.dataclass(frozen=True)
class Curation:
    """The settings, with the models pinned and the lists read. Making one finds most mistakes."""

    data: DataConfig
    config: CurateConfig
    lists: dict[str, list[str]]
    captioner: CurationModel | None
    embedder: CurationModel | None

    @classmethod
    def of(cls, data: DataConfig, config: CurateConfig) -> "Curation":
        return cls(
            config.reading(data),
            config,
            decisions.read_lists(config),
            curation_models.captioner(config) if config.captioner else None,
            curation_models.embedder(config) if config.drop_least_similar else None,
        )

    def run(
        self,
        root: str,
        shards: ShardSet | None = None,
        *,
        allow_pipe: bool = False,
        progress: Progress = no_progress,
        warn: Callable[[str], None] = lambda _: None,
    ) -> tuple[Manifest, bool]:
        """Return the curated `shards`, and whether anything had to be made.

        Without shards, the views stand in for them, and the output is only to be looked at.
        """
        found, ran = shard_dataset(
            self.data, root, allow_pipe=allow_pipe, progress=progress, views=True
        )
        if ran:
            integrity.trust(found.files.values())
        views = ShardSet(found)
        rules = self._rules_for_copies(root, shards, views)
        output = self._describe(root, shards or views, views, rules)
        stored, ran = find_intact(output.uri, warn)
        if stored:
            return stored, ran
        with contextlib.closing(scratch_database()) as db:
            table = Table(db, shards or views, views)
            output = self._decide(output, table, root, progress)
            if shards:
                decisions.require_both_splits(table)
            return self._write(output, table, shards or views, views).commit(), True

    def _rules_for_copies(self, root: str, shards: ShardSet | None, views: ShardSet) -> int:
        """Choose the version of the search for copies under which the output is stored.

        Shards that were curated under the first stay so until the data or the settings change,
        since newer rules alone must not have their models trained again.
        """
        if not self.config.near_duplicates:
            return _FIRST_RULES_FOR_COPIES
        if shards:
            older = self._describe(root, shards, views, _FIRST_RULES_FOR_COPIES)
            if find_intact(older.uri)[0]:
                return _FIRST_RULES_FOR_COPIES
        return duplicates.VERSION

    def _describe(self, root: str, shards: ShardSet, views: ShardSet, rules: int) -> Manifest:
        """Return the output's manifest, with its key and what it is made from."""
        inputs = {"shards": shards.manifest.key, "views": views.manifest.key}
        networks = [each for each in (self.captioner, self.embedder) if each]
        for model in (curation_models.fingerprinter(), *networks):
            inputs[model.name] = model.identity
        inputs["lists"] = digest(self.lists)
        settings = keyed(self.config) | {
            "policy": shards.manifest.settings["policy"],
            "sources": {
                each.name: [self.data.repeats[each.name], each.caption_mode, each.caption_prompt]
                for each in self.data.named_sources
            },
            "max_caption_length": self.data.max_caption_length,
        }
        if self.data.trigger is not None:
            settings["trigger"] = self.data.trigger
        if self.config.near_duplicates and "has_own_split" in shards.manifest.details:
            # An output that was stored without this may have test images among those to train on.
            settings["keeps_own_split"] = True
        key = stage_key(CURATED_KIND, _VERSION + rules, inputs, settings)
        sources = {"shards": shards.manifest.uri, "views": views.manifest.uri}
        details = {
            "config": dataclasses.asdict(self.data),
            # With the lists themselves, since their files will change.
            "curate": dataclasses.asdict(self.config) | self.lists,
            "sources": {name: storage.relative(uri, root) for name, uri in sources.items()},
            "models": {model.name: model.published for model in networks},
            "rejected": shards.manifest.details["reasons"],
        }
        return dataclasses.replace(
            OutputFolder(root, CURATED_KIND).describe(key, inputs),
            settings=settings,
            files={"rejects": shards.manifest.files["rejects"]},
            details=details,
        )

    def _decide(self, output: Manifest, table: Table, root: str, progress: Progress) -> Manifest:
        """Record in the table which samples and captions are dropped.

        Every model runs before any threshold applies, so that changing one computes nothing.
        """
        config = self.config
        results = Results(table, root)
        notes = decisions.apply_lists(table, config, self.lists)
        every = "SELECT view_tar, view_offset, view_size, '' FROM samples WHERE reason IS NULL"
        computed: dict[str, float] = {"captioned": 0, "embedded": 0}
        computed["fingerprinted"] = results.fill(curation_models.fingerprinter(), every, progress)
        if self.captioner:
            computed["captioned"] = captions.write_captions(
                table, results, self.captioner, config, self.data, progress
            )
        if self.data.trigger is not None:
            captions.fill_with_trigger(table, self.data)
        if self.embedder:
            computed["embedded"] = captions.embed(table, results, self.embedder, progress)
        decisions.drop_junk(table, config)
        if self.embedder:
            captions.score_captions(table)
            decisions.drop_least_similar(table, config.drop_least_similar)
        if config.near_duplicates:
            verdicts = StoredVerdicts(table.db, root)
            decisions.drop_copies(table, verdicts, progress)
            verdicts.flush()
            computed["compared"] = verdicts.num_added
            results.used_parts += verdicts.used_parts
        parts = {
            f"part-{n}": storage.relative(uri, root) for n, uri in enumerate(results.used_parts)
        }
        details = output.details | {"notes": notes, "sources": output.details["sources"] | parts}
        return dataclasses.replace(output, metrics=computed, details=details)

    def _write(self, output: Manifest, table: Table, shards: ShardSet, views: ShardSet) -> Manifest:
        """Store the indexes and the report, and return the output with its counts."""
        kept = KeptSamples(table, self.data.repeats)
        with tempfile.TemporaryDirectory() as temp:
            listed = kept.store(output.uri, Path(temp))
        details = output.details | {"shards": listed.shards, "reasons": kept.reasons()}
        details["by_source"] = kept.by_source(views)
        details["captioner"] = self.captioner and self.captioner.published["name"]
        output = dataclasses.replace(
            output,
            inputs=output.inputs | kept.digests(shards),
            metrics=kept.counts(shards) | output.metrics,
            details=json.loads(json.dumps(details)),  # As it will be when it is loaded.
        )
        report = store(output.uri, REPORT, html_report(output, table).encode())
        return dataclasses.replace(output, files=output.files | listed.files | {REPORT: report})
