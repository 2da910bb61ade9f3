# Turns `CMD @512Kbps` into `weir run --rate 512Kbps -- CMD` when Enter is pressed.
__weir_accept_line() {
    local line
    if [[ $CONTEXT == start && $BUFFER == *[[:blank:]]@[0-9.]* ]] && line=$(command weir hook zsh --line="$BUFFER"); then
        BUFFER=$line
    fi
    zle __weir_earlier_accept_line -- "$@"
}
if [[ -o zle ]] && ! zle -l __weir_earlier_accept_line; then
    zle -A accept-line __weir_earlier_accept_line
    zle -N accept-line __weir_accept_line
fi
