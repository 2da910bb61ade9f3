# shellcheck shell=bash
# Turns `CMD @512Kbps` into `weir run --rate 512Kbps -- CMD` when Enter is pressed.
__weir_rewrite() {
    local line first=${__weir_first-}
    __weir_first=
    if [[ $first && $READLINE_LINE == *[[:blank:]]@[0-9.]* ]] && line=$(command weir hook bash --line="$READLINE_LINE"); then
        READLINE_LINE=$line
    fi
}
# Only the first line after a prompt begins a command.
__weir_prompt() {
    local status=$?
    __weir_first=1
    return $status
}
if [[ -o emacs || -o vi ]]; then
    # shellcheck disable=SC2128,SC2178 # If it is an array, this is its first element.
    [[ ${PROMPT_COMMAND-} == *__weir_prompt* ]] || PROMPT_COMMAND="__weir_prompt${PROMPT_COMMAND:+; $PROMPT_COMMAND}"
    for __weir_keys in emacs vi-insert vi-command; do
        bind -m "$__weir_keys" -x '"\e[9901~": __weir_rewrite'
        bind -m "$__weir_keys" '"\e[9902~": accept-line'
        bind -m "$__weir_keys" '"\C-m": "\e[9901~\e[9902~"'
        bind -m "$__weir_keys" '"\C-j": "\e[9901~\e[9902~"'
    done
    unset __weir_keys
fi
