"""The index: the tables as Parquet partitions in the run's cache, each rebuilt only when its input files change."""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from ...schemas import rows
from ...schemas.io.atomic import atomic_write
from ...schemas.io.fingerprints import compute_fingerprint
from .matched_samples import PREDICTORS, build_matched_tables, sample_shards
from .results import RunResults
from .tables import TableRow, build_exclusion_table, build_label_tables

INDEX_VERSION = 5  # increment it when a table changes
SHARDS_PER_PARTITION = 32
ROW_GROUP_SIZE = 32_768  # a gallery reads one row group per image
TABLE_NAMES_BY_BUILDER = {
    build_label_tables: ("images", "labels", "candidates", "shards", "concepts"),
    build_exclusion_table: ("exclusions",),
    build_matched_tables: ("matched_images", "matched_boxes"),
}
# By default DuckDB downloads extensions on demand, and spills to the working directory.
DUCKDB_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}


@dataclass(frozen=True)
class Partition:
    name: str  # its builder and batch of shards; unlike `paths`, independent of the inputs' contents
    paths: dict[str, Path]  # by table name
    build_tables: Callable[[], dict[str, pa.Table]]

    def exists(self) -> bool:
        return all(path.exists() for path in self.paths.values())

    def write_tables(self) -> None:
        for table_name, table in self.build_tables().items():
            string_columns: Any = [field.name for field in table.schema if field.type == pa.string()]
            with atomic_write(self.paths[table_name]) as temporary_path:
                pq.write_table(table, temporary_path, row_group_size=ROW_GROUP_SIZE, use_dictionary=string_columns)


def _enumerate_batches[Item](items: Iterable[Item]) -> Iterator[tuple[int, Sequence[Item]]]:
    return enumerate(batched(items, SHARDS_PER_PARTITION, strict=False))


def list_partitions(results: RunResults, directory: Path) -> tuple[list[Partition], list[Partition]]:
    """Return an empty partition for each builder, which defines its tables' columns, and the run's partitions."""
    classes_fingerprint, partitions = compute_fingerprint(list(results.concepts)), []
    fusion_settings = results.job_graph.settings.model_dump(mode="json", include={"label", "ground", "select"})

    def create_partition(
        builder: Callable, batch_index: int, batch: Sequence, inputs: Iterable[Path | None] = (), settings: Any = None
    ) -> Partition:
        input_stamps = [(path.name, path.stat().st_mtime_ns) for path in inputs if path]
        fingerprint = compute_fingerprint(INDEX_VERSION, list(batch), classes_fingerprint, input_stamps, settings)
        paths = {name: directory / f"{name}-{fingerprint}.parquet" for name in TABLE_NAMES_BY_BUILDER[builder]}
        return Partition(f"{builder.__name__}-{batch_index}", paths, partial(builder, results, batch))

    for batch_index, shard_indices in _enumerate_batches(range(len(results.source_shards))):
        shards = [results.source_shards[shard_index] for shard_index in shard_indices]
        inputs = (
            results.get_path(step_name, shard)
            for shard in shards
            for step_name in (rows.INGEST, rows.GROUND, results.find_labeling_step(shard), rows.POSTPROCESS_CAPTIONS)
        )
        computes_selection = any(results.find_labeling_step(shard) == rows.LABEL for shard in shards)
        settings = fusion_settings if computes_selection else None
        partitions.append(create_partition(build_label_tables, batch_index, shard_indices, inputs, settings))
    for batch_index, sampled_shards in _enumerate_batches(sample_shards(results).items()):
        step_names = (rows.INGEST, rows.SELECT, *PREDICTORS)
        inputs = (results.get_path(step_name, shard) for shard, _ in sampled_shards for step_name in step_names)
        partitions.append(create_partition(build_matched_tables, batch_index, sampled_shards, inputs, fusion_settings))
    for batch_index, shards in _enumerate_batches(results.job_graph.shards):
        inputs = (paths.get(shard) for shard in shards for paths in results.current_paths.values())
        partitions.append(create_partition(build_exclusion_table, batch_index, shards, inputs))
    return [create_partition(builder, -1, []) for builder in TABLE_NAMES_BY_BUILDER], partitions


class RunIndex:
    """SQL queries on a fixed set of partitions."""

    def __init__(self, partitions: Iterable[Partition]) -> None:
        self.partitions = list(partitions)

    @cached_property
    def _connection(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config=DUCKDB_CONFIG)
        for name in chain.from_iterable(TABLE_NAMES_BY_BUILDER.values()):
            paths = [partition.paths[name] for partition in self.partitions if name in partition.paths]
            # DuckDB treats a path as a glob pattern, and by default a directory named `a=b` as a column.
            patterns = [glob.escape(str(path)) for path in paths]
            connection.read_parquet(patterns, hive_partitioning=False).create_view(name)
        return connection

    def query_rows(self, sql: str, *parameters: Any) -> list[TableRow]:
        with self._connection.cursor() as cursor:
            records = cursor.execute(sql, parameters).fetchall()
            column_names = [column[0] for column in cursor.description or ()]
        return [dict(zip(column_names, record, strict=True)) for record in records]

    def query_value(self, sql: str, *parameters: Any) -> Any:
        (value,) = self.query_rows(sql, *parameters)[0].values()
        return value

    def query_image_rows(
        self, table_name: str, image_indices: Iterable[int], condition: str = "true", *parameters: Any
    ) -> list[TableRow]:
        """Return a table's rows for `image_indices`, which are inlined so that DuckDB skips the other row groups."""
        literals = ", ".join(str(int(image_index)) for image_index in image_indices)
        sql = f"FROM {table_name} WHERE image_index IN ({literals}) AND {condition}"
        return self.query_rows(sql, *parameters) if literals else []
