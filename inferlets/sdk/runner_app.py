"""The runner component's entry point. All of this runs once, at build time, and is kept as a snapshot."""

import gc

import wit_world

from inferlet._runner import heap, launch, stdlib

stdlib.preserve()
launch.warm_up()
gc.collect()
heap.plug_holes()
gc.freeze()  # collections in a run then leave the snapshot's pages shared


class WitWorld(wit_world.WitWorld):
    def run(self) -> None:
        launch.run()
