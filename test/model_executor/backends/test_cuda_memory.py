from support.cuda import CUDA, assert_passed

from ledgerserve.model_executor.doctor.checks import memory
from ledgerserve.model_executor.doctor.context import HYBRID


def test_pools_shrink_during_generation_and_the_model_sleeps_and_wakes(doctor):
    assert_passed(memory.check_model(doctor, CUDA, HYBRID | {"head_dim": 16}))
