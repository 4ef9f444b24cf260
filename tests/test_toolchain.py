"""What a machine's toolkit lacks is not charged to a candidate, and code for another card is told so."""

from kernel_contract.runner import toolchain
from kernel_contract.runner.failures import explain


def test_libraries_that_have_only_a_versioned_name_are_linked_by_path(tmp_path, monkeypatch):
    (cudnn := tmp_path / "cudnn" / "lib" / "libcudnn.so.9").parent.mkdir(parents=True)
    cudnn.touch()
    monkeypatch.setattr(toolchain, "_WHEELS", tmp_path)
    monkeypatch.setattr(toolchain.driver, "libcuda_dirs", lambda: ["/driver"])
    found = toolchain.link_flags(["-lcuda", "-lcudnn", "-lcufft", "-lm"])
    assert found == ["/driver/libcuda.so.1", str(cudnn), "-lcufft", "-lm"]


def test_only_a_standard_that_pytorch_may_have_outgrown_is_dropped():
    assert toolchain.compile_flags(["-O3", "-std=c++17", "--std=c++14", "-std=c++20"]) == ["-O3", "-std=c++20"]


def test_an_instruction_of_another_card_is_named():
    line = "ptxas a.ptx, line 25; error   : Instruction 'tcgen05.fence' not supported on .target 'sm_90a'"
    text = explain(RuntimeError(f"Error building extension 'e': [1/3] nvcc\n{line}\nninja: build stopped"))
    assert text.startswith("it was not written or built for this card, which is sm_") and "tcgen05.fence" in text
