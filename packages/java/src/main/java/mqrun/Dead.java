package mqrun;

/** Dead-letters the message now. Anything else that is thrown retries it. */
public final class Dead extends RuntimeException {
    private static final long serialVersionUID = 1;

    public Dead(String reason) {
        super(reason);
    }

    public Dead(String reason, Throwable cause) {
        super(reason, cause);
    }
}
