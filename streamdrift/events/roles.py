"""Classifies each field of a record as a role (id, time, prediction and so on), a feature, or ignored."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from streamdrift.config import Config
from streamdrift.config.fields import FEATURES_PREFIX, FIELD_ROLES
from streamdrift.events.batch import casefold_name, normalize_column_names
from streamdrift.events.column import Column
from streamdrift.events.field_collector import MAX_FIELD_COUNT

type StreamKind = Literal["events", "labels"]

# The roles whose value may be a map of class probabilities.
_PROBABILITY_MAP_ROLES = ("prediction", "challenger")


class RoleMapper:
    """Applies the ``[fields]`` settings to one stream. Paths are dotted, and match case-insensitively."""

    def __init__(self, config: Config, stream: StreamKind) -> None:
        settings = config.fields
        if stream == "labels":
            paths = {
                "id": settings.label_id or settings.id,
                "time": settings.time if settings.label_time is None else settings.label_time,
                "label": settings.label,
                "weight": settings.weight,
            }
        else:
            paths = {role: getattr(settings, role) for role in FIELD_ROLES}
        # An empty path disables its role.
        self.role_paths: dict[str, str] = {role: path for role, path in paths.items() if path}
        self._stream = stream
        self._segment_names = settings.segments
        self._entity_name = settings.entity if stream == "events" else None
        self._declared_names = (*settings.segments, *settings.types)
        self._ignored_names = {casefold_name(name) for name in settings.ignore}
        # A field that topics.filter restricts to one value is constant, and a reference may lack it.
        constant_paths = (path for path, values in config.topics.filter.items() if len(values) == 1)
        constant_names = {casefold_name(path.removeprefix(FEATURES_PREFIX)) for path in constant_paths}
        self._ignored_names |= constant_names.difference(map(casefold_name, self._declared_names))
        self.is_ignored = lru_cache(2 * MAX_FIELD_COUNT)(self._is_path_ignored)
        self._is_excluded = lru_cache(2 * MAX_FIELD_COUNT)(self._is_path_excluded)
        self._get_feature_names = lru_cache(1)(self._map_paths_to_features)

    def assign_roles(self, columns: Mapping[str, Column]) -> tuple[dict[str, Column], dict[str, Column]]:
        """Split ``columns``, keyed by path, into (columns by role, columns by feature name)."""
        columns = normalize_column_names(columns, self.role_paths.values())
        roles = {role: columns[path] for role, path in self.role_paths.items() if path in columns}
        # A role's field is also a feature if it is a segment.
        non_feature_paths = set(self.role_paths.values()).difference(self._segment_names)
        for role in self.role_paths.keys() & _PROBABILITY_MAP_ROLES:
            prefix = self.role_paths[role] + "."
            if class_paths := sorted(path for path in columns if path.startswith(prefix)):
                columns_by_class = {path.removeprefix(prefix): columns[path] for path in class_paths}
                map_column = Column.from_class_columns(columns_by_class)
                roles[role] = roles[role].fill_absent(map_column) if role in roles else map_column
                non_feature_paths.update(class_paths)
        features: dict[str, Column] = {}
        if self._stream == "events":
            for path, name in self._get_feature_names(frozenset(columns.keys() - non_feature_paths)).items():
                column = columns[path]
                features[name] = features[name].fill_absent(column) if name in features else column
        if self._entity_name:
            paths = (self._entity_name, FEATURES_PREFIX + self._entity_name)
            entity_columns = normalize_column_names(columns, paths)
            for path in filter(entity_columns.__contains__, paths):
                column = entity_columns[path]
                roles["entity"] = column.fill_absent(roles["entity"]) if "entity" in roles else column
        return roles, normalize_column_names(features, self._declared_names)

    def is_feature_ignored(self, name: str) -> bool:
        """Return whether the feature is ignored, at the top level or inside the ``features`` object."""
        return self._is_excluded(name) or self._is_excluded(FEATURES_PREFIX + name)

    def _map_paths_to_features(self, paths: frozenset[str]) -> dict[str, str]:
        """Return feature names by path, in order of precedence: ``features.x`` before ``x``."""
        sorted_paths = sorted(paths, key=lambda path: (not path.startswith(FEATURES_PREFIX), path))
        return {
            path: path.removeprefix(FEATURES_PREFIX) for path in sorted_paths if not self._is_excluded(path)
        }

    def _is_path_ignored(self, path: str) -> bool:
        """Return whether ``path`` need not be decoded. The entity is decoded even if it is not a feature."""
        prefix = casefold_name(path).removeprefix(FEATURES_PREFIX) + "."
        contains_entity = self._entity_name and f"{casefold_name(self._entity_name)}.".startswith(prefix)
        return not contains_entity and self._is_path_excluded(path)

    def _is_path_excluded(self, path: str) -> bool:
        """Return whether neither ``path`` nor any path below it is a role or a feature."""
        path = casefold_name(path)
        for role, configured_path in self.role_paths.items():
            role_path = casefold_name(configured_path)
            contains_role = f"{role_path}.".startswith(f"{path}.")
            is_class_probability = role in _PROBABILITY_MAP_ROLES and path.startswith(f"{role_path}.")
            if contains_role or is_class_probability:
                return False
        if self._stream == "labels":
            return True  # a label has no features
        name = path.removeprefix(FEATURES_PREFIX)
        return any(f"{name}.".startswith(f"{ignored_name}.") for ignored_name in self._ignored_names)
