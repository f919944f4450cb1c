from tests.frameworks import rig

rig.only_in("ray")
