package shop;

import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.web.bind.annotation.GetMapping;
import org.springframework.web.bind.annotation.PostMapping;
import org.springframework.web.bind.annotation.RequestBody;
import org.springframework.web.bind.annotation.RequestHeader;
import org.springframework.web.bind.annotation.RestController;

/** A service with no RocketMQ client: mqrun posts each message to it. */
@SpringBootApplication
@RestController
public class Stock {
    private static final Logger LOG = LoggerFactory.getLogger(Stock.class);

    record Order(String order, String item, int count) {}

    private final JdbcTemplate db;

    Stock(JdbcTemplate db) {
        this.db = db;
    }

    public static void main(String[] args) {
        SpringApplication.run(Stock.class, args);
    }

    /** Returning acknowledges the message, and an exception retries it. */
    @PostMapping("/orders")
    void book(@RequestBody Order order, @RequestHeader("ce-attempt") int attempt) {
        // A crash can deliver an order again, so booking it twice must be harmless.
        db.update("MERGE INTO bookings KEY (id) VALUES (?, ?, ?)", order.order(), order.item(), order.count());
        LOG.info("booked {} on attempt {}", order.order(), attempt);
    }

    @GetMapping("/ready")
    void ready() {
        db.execute("SELECT 1");
    }
}
