package mqrun;

import java.util.List;

/** By returning, acks each message but those that it has {@link Message#fail failed}. By throwing, fails them all. */
@FunctionalInterface
public interface BatchHandler {
    void handle(List<Message> messages) throws Exception;
}
