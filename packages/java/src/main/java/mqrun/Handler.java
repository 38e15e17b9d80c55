package mqrun;

/** Acks a message by returning. Its thread is interrupted when its timeout or the grace period is over. */
@FunctionalInterface
public interface Handler {
    void handle(Message message) throws Exception;
}
