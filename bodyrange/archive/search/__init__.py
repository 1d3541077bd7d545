"""Search for labelled series by patient, metadata and anatomy.

``index`` writes the index rows of a label. ``conditions`` translates filters to SQL, and ``query`` reads
pages of matches. ``statistics``, ``studies`` and ``tag_corrections`` build on those.
"""

from bodyrange.archive.search.index import delete_unused_facet_groups, index_label, require_complete_index
from bodyrange.archive.search.query import (
    SearchPage,
    count_matching_labels,
    iter_matching_labels,
    search_labels,
)

__all__ = [
    "SearchPage",
    "count_matching_labels",
    "delete_unused_facet_groups",
    "index_label",
    "iter_matching_labels",
    "require_complete_index",
    "search_labels",
]
