use std::process::Command;

use testkit::{assert_has, complaint_of, stdout_of};

use crate::gpu_dra;

#[test]
fn bash_completes_the_visible_commands_and_their_flags() {
    let script = stdout_of(gpu_dra("completions").arg("bash"));
    let complete = |words: &str| {
        let call = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $(complete -p gpu-dra | grep -o '_gpu[^ ]*') gpu-dra "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}""#;
        stdout_of(
            Command::new("bash").arg("-c").arg(format!("{script}\nCOMP_WORDS=(gpu-dra {words})\n{call}")),
        )
    };
    assert_eq!(["sta", "status --con", "nvml"].map(complete), ["status\n", "--context\n", "\n"]);
}

#[test]
fn other_shells_have_a_script_or_are_refused() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert_has(stdout_of(gpu_dra("completions").arg(shell)), "validate");
    }
    assert_has(complaint_of(gpu_dra("completions").arg("csh")), "possible values: bash");
}
