package mqrun;

import java.time.Duration;

/** Retries the message, with no stack trace in the log. */
public final class Retry extends RuntimeException {
    private static final long serialVersionUID = 1;

    final Duration delay;

    public Retry(String reason) {
        this(reason, null);
    }

    /** The delay takes the place of the consumer's backoff. */
    public Retry(String reason, Duration delay) {
        super(reason);
        this.delay = delay;
    }
}
