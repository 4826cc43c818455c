"""Checks a cache manager's books against the block tables of all sequences that have not ended."""

from omni_pipelines.kv.hybrid import HybridManager, Snapshot


def audit(manager, block_tables):
    indexed = {block for root in manager.roots.values() for block in root.subtree() if block is not root}
    leased = [block for block_table in block_tables for block in block_table.blocks if block.place]
    places = [block.place for block in indexed | set(leased)]
    assert None not in places and len(set(places)) == len(places)
    for index, tier in enumerate(manager.tiers):
        assert sum(place.tier == index for place in places) == tier.used <= tier.capacity
        assert all(place.page < tier.capacity for place in places if place.tier == index)
    running = {block for block_table in block_tables if block_table.running for block in block_table.blocks}
    assert all(block.place.tier == 0 for block in running) and all(root.children for root in manager.roots.values())
    stats = manager.stats
    assert stats.used_pages == len(running)
    assert stats.free_pages + stats.cached_pages + stats.used_pages == manager.capacity
    for block_table in block_tables:  # nothing open is indexed
        assert not indexed & set(block_table.blocks[block_table.length // manager.page_size :])
    if isinstance(manager, HybridManager):
        _audit_states(manager, block_tables, indexed)


def _audit_states(manager, block_tables, indexed):
    slots = [block_table.slot for block_table in block_tables if block_table.slot is not None]
    assert len(set(slots)) == len(slots) == manager.stats.used_states
    assert all(slot < manager.num_slots for slot in slots)
    assert all(block_table.slot is not None for block_table in block_tables if block_table.running)
    snapshots = {block for block in indexed if isinstance(block, Snapshot)}
    assert snapshots == set(manager.snapshots)
    assert manager.max_snapshots is None or len(snapshots) <= manager.max_snapshots
    for snapshot in snapshots:
        assert len(snapshot.state_pages) == manager.pages_per_state
        assert not any(block.locks or block.holds for block in snapshot.blocks)
